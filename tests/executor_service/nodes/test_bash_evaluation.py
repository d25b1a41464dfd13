"""However a value comes to where bash evaluates data, it never runs a command."""

import subprocess

import pytest

from service_kit.errors import RuntallyError
from tests.support.awkward_text import assert_nothing_ran
from tests.support.steps import run_node

IN_BRACKETS = "x[$(touch${IFS}ran)]"
BARE = "$(touch ran)"

# Each prints 3 when the value, §, is 2.
EVALUATED = r"""
echo $(( § + 1 ))
[[ "§" -gt 0 ]] && echo 3
(( n = § + 1 )); echo $n
let "n = § + 1"; echo $n
x=(1 2 3); echo ${x[§]}
x=123; echo ${x:§}
: ${n:=§}; echo $((n + 1))
: "${n=§}"; echo $((n + 1))
to=n; : ${!to:=§}; echo $((n + 1))
n=${unset:-§}; echo $((n + 1))
n=§; m=n; k=m; echo $((k + 1))
n=; n+="§"; [[ n -eq 2 ]] && echo 3
x=("§"); echo $((x[0] + 1))
x[1]=§; n=${x[1]}; echo $((n + 1))
declare -i n; n=§+1; echo $n
OPTIND=§; echo 3
export n="§"; bash -c 'echo $((n + 1))'
n="§" bash <<'E'⏎echo $((n + 1))⏎E
n=§; eval 'echo $((n + 1))'
n=§; eval "echo \$((n + 1))"
env n="§" bash -c 'echo $((n + 1))'
export n=§; bash <<< 'echo $((n + 1))'
export n=§; bash <<E⏎echo \$((n + 1))⏎E
f() if (($1)); then echo 3; fi; call=f; $call "§"
n=§; exec {x[n]}>/dev/null; echo 3
n=§; echo `echo $((n + 1))`
n=§; cat <<E⏎$((n + 1))⏎E
f() { echo $(($1 + 1)); }; f "§"
function f { local n=$1; echo $((n + 1)); }; f "§"
f() { echo "§"; }; echo $(( $(f) + 1 ))
f() { for n; do echo $((n + 1)); done; }; f "§"
set -- "§"; echo $((${1} + 1))
set -- -n "§"; getopts n: o; echo $((OPTARG + 1))
getopts n: o -n "§"; echo $((OPTARG + 1))
bash -c 'echo $(($1 + 1))' - "§"
n=$(echo "§"); echo $((n + 1))
n=`echo "§" | tr -d ' '`; echo $((n + 1))
n=$(cat <<E⏎§⏎E⏎); echo $((n + 1))
echo $(( $(printf %s "§") + $(wc -l <<< x) ))
read -r <<< "§"; echo $((REPLY + 1))
mapfile -t x <<< "§"; echo $((x + 1))
echo "§" | while read -r n; do echo $((n + 1)); done
while read -r n; do echo $((n + 1)); done <<< "§"
read -r n < <(echo "§"); echo $((n + 1))
[[ "n=§" =~ n=(.*) ]]; echo $((BASH_REMATCH[1] + 1))
: "§"; echo $(($_ + 1))
printf -vn %s "§"; echo $((n + 1))
to=n; printf -v "$to" %s "§"; echo $((n + 1))
to=n; declare "$to=§"; echo $((n + 1))
declare -n alias=n; alias=§; echo $((n + 1))
m=§; declare -n alias=m; echo $((alias + 1))
m=§; from=m; echo $((${!from} + 1))
n=§; set -- 1 3; echo ${!n}
n=§; x=(1); unset "$n" 2>/dev/null; echo 3
n=§; read -r "v$n" <<< 3; echo $v2
n=§; printf -v "v$n" 3; echo $v2
n=§; declare "v$n=3"; echo $v2
n=§; declare -n alias="v$n"; alias=3; echo $v2
n=§; v2=; [[ -v v$n ]] && echo 3
n=§; v2=; test -v "v$n" && echo 3
""".strip().splitlines()

# The same, where a command needs no brackets around it.
EXPANDED_TWICE = r"""
n=§; let "x[$n] = 3"; echo ${x[2]}
n=§; printf -v "x[$n]" 3; echo ${x[2]}
n=§; x=(1 2 3); at="x[$n]"; echo ${!at}
n=§; x=(1 2 3); test -v "x[$n]" && echo 3
n=§; declare -a x="($n 3)"; echo ${x[1]}
n=§; x=(); declare x="($n 3)"; echo ${x[1]}
n=§; compgen -W "$n" >/dev/null; echo 3
n=§; : "${n@P}"; echo 3
n=§; echo 3 >&"f$n"; cat f2
""".strip().splitlines()

SOURCES = {
    "$ARGUMENTS": lambda value: {"message": value},
    "$INPUTS_N": lambda value: {"inputs": {"n": value}},
    "$a.output": lambda value: {"outputs": {"a": value}},
}


def spelt(script, source):
    return {"bash": script.replace("§", source).replace("⏎", "\n")}


@pytest.mark.parametrize(
    ("script", "harmful"),
    [(each, IN_BRACKETS) for each in EVALUATED] + [(each, BARE) for each in EXPANDED_TWICE],
)
async def test_a_value_that_bash_would_run_is_refused(script, harmful, tmp_path):
    for source, given in SOURCES.items():
        assert (await run_node(spelt(script, source), tmp_path, **given("2"))).output == "3"
        with pytest.raises(RuntallyError, match=rf"\{source} must be"):
            await run_node(spelt(script, source), tmp_path, **given(harmful))
    assert_nothing_ran(tmp_path)
    # Unchecked, it does run, so the case is a real one.
    unchecked = ["bash", "-c", spelt(script, "$VALUE")["bash"]]
    subprocess.run(unchecked, env={"VALUE": harmful}, cwd=tmp_path, capture_output=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("script", "n", "message"),
    [
        ("echo $((INPUTS_N))", "ARGUMENTS", IN_BRACKETS),
        ("title=$ARGUMENTS; echo $((INPUTS_N))", "1+title", IN_BRACKETS),
        (": $ARGUMENTS; echo ${!INPUTS_N}", "x[USER_MESSAGE]", IN_BRACKETS),
        ("echo $(( $INPUTS_N + $ARGUMENTS ))", "x[", f"{BARE}]"),
        ('key=N; from="INPUTS_$key"; echo $((${!from}))', IN_BRACKETS, ""),
        ("for name in ${!ARG*}; do echo $((name)); done", "", IN_BRACKETS),
        ("echo $((INPUTS_N))", f'x["]"{BARE}]', ""),
        ("echo $((INPUTS_N))", "x[y[0]+`touch ran`]", ""),
        ("limit=1; [[ $INPUTS_N -le limit ]]", "limit=99", ""),
        ("[ -z $INPUTS_N ]", f"a -o -v {IN_BRACKETS}", ""),
        ('printf "$INPUTS_N" x', f"-v{IN_BRACKETS}", ""),
    ],
)
async def test_a_value_cannot_get_there_by_a_detour(script, n, message, tmp_path):
    with pytest.raises(RuntallyError, match="must be free of commands"):
        await run_node({"bash": script}, tmp_path, inputs={"n": n}, message=message)
    assert_nothing_ran(tmp_path)


@pytest.mark.parametrize(
    "script",
    [
        'echo "§"',
        'i=0; ((i++)); [[ $INPUTS_COUNT -gt 0 ]] && echo "§"',
        'start=$(date +%s); text="§"; : $(( $(date +%s) - start + ${#text} )); echo "$text"',
        'lines=$(echo "§" | wc -l | tr -d " "); [[ $lines -gt 0 ]] && echo "§"',
        'text="§"; digits=${text//[^0-9]/}; : $((10#0$digits)); echo "$text"',
        'text="§"; for name in text; do echo "${!name}"; done',
        'x=("§"); for i in "${!x[@]}"; do echo "${x[$i]}"; done',
        'say() { local text="$1"; [ -n "$text" ] && printf "%s\\n" "$text"; }; say "§"',
    ],
)
async def test_text_that_is_not_evaluated_passes_unchanged(script, tmp_path):
    text = f"a=1 see [`this`](url), {IN_BRACKETS} and ["
    for source, given in SOURCES.items():
        run = given(text)
        run["inputs"] = {"count": "1", **run.get("inputs", {})}
        assert (await run_node(spelt(script, source), tmp_path, **run)).output == text
    assert_nothing_ran(tmp_path)


@pytest.mark.parametrize(
    ("script", "message", "expected"),
    [
        ("echo $(( $ARGUMENTS ))", "(1 + 2) * 3 >= 9", "1"),
        (
            "[[ $ARGUMENTS =~ ^[0-9]+$ ]] && echo $((ARGUMENTS)) || echo text",
            "Fix [bug] in `a[0]`, and set x=$(pwd)",
            "text",
        ),
        (
            'n=$(echo "$ARGUMENTS" | cut -c6); echo $((n + 1))',
            r'{"n":2,"notes":["use `data[\"key\"]`", "see [`a`](b)"]}',
            "3",
        ),
    ],
)
async def test_ordinary_values_pass_where_they_are_evaluated(script, message, expected, tmp_path):
    assert (await run_node({"bash": script}, tmp_path, message=message)).output == expected
