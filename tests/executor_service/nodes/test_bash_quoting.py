"""A value reaches real bash as exactly its text from every position, and never runs."""

import asyncio

import pytest
from hypothesis import example, given, settings

from service_kit.errors import RuntallyError
from tests.support.awkward_text import AWKWARD_TEXT, FIVE_MEGABYTES, NASTIEST, assert_nothing_ran
from tests.support.steps import run_node

# Each prints `<VALUE>`, with § standing for the reference.
POSITIONS = r"""
printf %s '<'§'>'
---
v=§; printf '<%s>' "$v"
---
set -- §; [ $# = 1 ] && printf '<%s>' "$1"
---
printf %s "<§>"
---
printf %s '<§>'
---
printf %s $'\x3c§\x3e'
---
v=$'\'§'; printf '<%s>' "${v:1}"
---
printf %s $"<§>"
---
printf %s "$(printf %s "<§>")"
---
printf %s "$(printf '<%s>' §)"
---
printf %s "$(printf %s "$(printf %s '<§>')")"
---
printf %s "$(case a in (b) ;; a) printf %s '<§>';; esac)"
---
printf %s "$( (printf %s '<§>') )"
---
printf %s "$((printf %s '<§>') | cat)"
---
((printf '<%s' §); printf '>')
---
printf %s "$(: # it's ) a comment
printf '<%s>' §)"
---
v=`printf '<%s>' §`; printf %s "$v"
---
printf %s "`printf %s '<§>'`"
---
printf %s "`printf %s \"<§>\"`"
---
v=`w=\`printf %s "<§>"\`; printf %s "$w"`; printf %s "$v"
---
cat <(printf '<%s>' §)
---
printf '<%s>' ${unset:-§}
---
printf %s "<${unset:-§}>"
---
printf %s "<${unset-"§"}>"
---
printf %s ${unset:-'<§>'}
---
v="${unset:-'§'}"; printf '<%s>' "${v:1:${#v}-2}"
---
v='<.>'; printf %s "${v/./§}"
---
v='<.>'; printf %s "${v/./'§'}"
---
v=(§ '<§>' [5]="§"); [ ${#v[@]} = 3 ] && printf %s "${v[1]}"
---
declare -a v=(§); printf '<%s>' "${v[0]}"
---
f() { local v=§; printf '<%s>' "$v"; }; f
---
function f { printf '<%s>' §; }; f
---
for v in §; do printf '<%s>' "$v"; done
---
case x§ in 'x§') printf %s "<§>";; esac
---
[[ x§ == x§ && ( -n "x§" ) ]] && printf %s "<§>"
---
[[ ( 'fixes #1' =~ (fixes #[0-9]+)|x )&& -n x ]] && printf %s "<§>"
---
# don't run § "
printf '<%s>' § # or § '
---
v=a#§; printf '<%s>' "${v:2}"
---
printf '<%s>' \
  §
---
v="$§"; [ "${v:0:1}" = '$' ] && printf '<%s>' "${v:1}"
---
line <<< "<§>"
---
line <<END
<§>
END
---
line <<END; : 'it is §'
<§>
END
---
line <<-END
	<§>
	END
---
line <<END
$(printf %s '<§>')
END
---
line <<END
`printf '<%s>' §`
END
---
line <<END
<${unset:-§}>
END
---
tail -n +4 <<END | line
it's "$((1 << 2))
END of it
 END
<§>
END
---
line <<'END'
<§>
END
---
line <<\END
<§>
END
---
line <<-"E N"D
	<§>
	E ND
---
{ read -r first; [ "$first" = '$HOME `x` \' ] && line; } <<'END'
$HOME `x` \
<§>
END
---
line 3<<A <<'B'
$(: §)
A
<§>
B
---
printf %s "$(cat <<'END'
<§>
END
)"
---
eval 'printf "<%s>" §'
---
(trap 'printf %s "<§>"' EXIT)
---
: $((1 << 2)); printf %s '<§>'
""".strip().split("\n---\n")

# Not for large values: bash matches patterns in quadratic time, and a child cannot inherit them.
SMALL_POSITIONS = [
    """sh -c 'printf "<%s>" §'""",
    """v='§<§>'; printf %s "${v#§}" """,
    """v='<§>§'; printf %s "${v%'§'}" """,
    """[[ x§ =~ ^(y|x'§')$ ]] && printf %s "<§>" """,
]
LINE = """line() { IFS= read -rd '' text; printf %s "${text%$'\\n'}"; }\n"""


def run_positions(positions, value, directory):
    script = LINE + "\nprintf '\\0'\n".join(positions).replace("§", "$a.output")
    outcome = asyncio.run(run_node({"bash": script}, directory, {"a": value}))
    results = outcome.output.split("\0")
    expected = f"<{value}>"
    wrong = [each for each, result in zip(positions, results, strict=True) if result != expected]
    assert not wrong
    assert_nothing_ran(directory)


@given(value=AWKWARD_TEXT)
@example(value="")
@example(value=NASTIEST)
@settings(max_examples=40)
def test_any_value_arrives_from_every_position(value, tmp_path_factory):
    run_positions(POSITIONS + SMALL_POSITIONS, value, tmp_path_factory.mktemp("bash"))


def test_a_value_too_large_for_the_environment_arrives_from_every_position(tmp_path):
    run_positions(POSITIONS, NASTIEST * (130_000 // len(NASTIEST)), tmp_path)


def test_five_megabytes_arrive(tmp_path):
    positions = ["printf '<%s>' §", 'printf %s "<§>"', "printf %s '<§>'", "line <<'E'\n<§>\nE"]
    run_positions(positions, FIVE_MEGABYTES, tmp_path)


async def test_a_child_shell_refuses_a_value_that_it_could_not_inherit(tmp_path):
    outcome = await run_node({"bash": "sh -c 'echo $a.output'"}, tmp_path, {"a": FIVE_MEGABYTES})
    assert "too large to pass to another shell" in outcome.error


# Each prints 3 when the value is 2.
ARITHMETIC = r"""
echo $(( § + 1 ))
bash -c 'echo $(( § + 1 ))'
echo "$((§+1))"
echo $(( "§" + (1) ))
echo $(( 10#§ + 1 ))
echo $(( ${unset:-§} + 1 ))
echo $[ § + 1 ]
(( v = § + 1 )); echo $v
if ((§ == 2)); then echo 3; fi
for ((v = 0; v <= §; v++)); do :; done; echo $v
let v=§+1; echo $v
let "v = § + 1"; echo $v
builtin let 'v = § + 1'; echo $v
declare -i v=§+1; echo $v
f() { local -i v; v="§ + 1"; echo $v; }; f
[[ § -eq 2 ]] && echo 3
[[ -n x && ( 1 -lt "§" ) ]] && echo 3
if ! [[ '§' -ne 2 ]]; then echo 3; fi
v=(1 2 3); echo ${v[§]}
v=(1 2 3); echo "${v["§"]}"
v[§]=3; echo ${v[2]}
v=([§]=3); echo ${v[2]}
declare v[§]=3; echo ${v[2]}
v=(3 4 5); unset 'v[§]' 'v[1]'; echo ${v[@]}
v=123; echo ${v:§}
v=123; echo "${v: -1:§}"
echo `echo $(( § + 1 ))`
cat <<E⏎$(( § + 1 ))⏎E
cat <<E⏎`[[ § -gt 1 ]] && echo 3`⏎E
v="${unset:-'$(( § + 1 ))'}"; echo ${v:1:1}
n=§; echo $((n + 1))
n="§"; [[ $n -eq 2 ]] && echo 3
""".strip().splitlines()

# Each prints 3 when the value is `v`.
NAMES_AND_CODE = r"""
declare §=3; echo $v
read -r -p '§ ' § <<< 3; echo $v
printf -v § 3; echo $v
v=; [[ -v § ]] && echo 3
v=; test -v "§" && echo 3
v=4; unset §; echo ${v-3}
v=3; declare -n w=§; echo $w
declare -a w="(§ 3)"; echo ${w[1]}
eval "§=3"; echo $v
trap "test § = v && echo 3" EXIT
bash -c "test § = v && echo 3"
env A=b /bin/sh -ec "test § = v && echo 3"
echo 3 >&§; cat v
""".strip().splitlines()


@pytest.mark.parametrize(
    ("script", "fitting"),
    [(each, "2") for each in ARITHMETIC] + [(each, "v") for each in NAMES_AND_CODE],
)
async def test_where_bash_evaluates_data_only_harmless_values_pass(script, fitting, tmp_path):
    keys = {"bash": script.replace("§", "$a.output").replace("⏎", "\n")}
    assert (await run_node(keys, tmp_path, {"a": fitting})).output == "3"
    with pytest.raises(RuntallyError, match=r"\$a.output must be"):
        await run_node(keys, tmp_path, {"a": "v[$(touch ran)]"})
    assert_nothing_ran(tmp_path)


@pytest.mark.parametrize(
    ("script", "value", "expected"),
    [
        ("echo $(( $a.output + 1 ))", "   41", "42"),
        ("echo $(( $a.output + 1 ))", "", "1"),
        ("echo $(( $(printf %s $a.output | wc -c) + 1 ))", "a b", "4"),
        ("[ $a.output -eq 1 ] 2>/dev/null || echo no", "v[$(touch ran)]", "no"),
        ("n=$a.output; [[ $n =~ ^[0-9]+$ ]] && echo $((n)) || echo no", "see [1]", "no"),
        ("n=$a.output; echo $(( ${#n} + $(wc -l <<< $n) ))", "v[$(touch ran)]", "16"),
        ("for i in {1..$a.output}; do printf $i; done", "  3", "123"),
        ("echo f{$a.output..6..$a.output}.txt", "2", "f2.txt f4.txt f6.txt"),
        ("bash -c 'echo `echo {0..$a.output}`'", "-1", "0 -1"),
        ('echo "{1..$a.output}" ${v:-1..$a.output}', "x y", "{1..x y} 1..x y"),
        ("echo data[$a.output]=x", "k", "data[k]=x"),
        ("eval $a.output", "echo asked; echo for", "asked\nfor"),
        ("bash -c 'echo \"$1\"' - $a.output", "$(touch ran)", "$(touch ran)"),
        ('echo \\$a.output "\\$a.output"', "x", "$a.output $a.output"),
        ("f() { echo $a.output; }; export -f f; bash -c f", "x", "x"),
        ("cat >/dev/null <<'E'\n$a.output\n\nE\necho $LINENO", "\n\n", "5"),
    ],
)
async def test_ordinary_uses_are_left_alone(script, value, expected, tmp_path):
    assert (await run_node({"bash": script}, tmp_path, {"a": value})).output == expected
    assert_nothing_ran(tmp_path)


@pytest.mark.parametrize(
    "script",
    [
        "for v in §; do echo $((v)); done",
        "v=§; w=$v; echo $((w))",
        "read v <<< §; echo $((v))",
        "printf -v v %s §; echo $((v))",
        "declare -i n; v=§; n=v; echo $n",
        "v=§; set -- 1 2 3; echo ${!v}",
        "echo {§..3}",
        "eval echo §",
        "bash -e <<'E'\necho §\nE",
        "sh <<E\necho §\nE",
        'bash <<< "echo §"',
        'bash -c -- "echo §"',
    ],
)
async def test_a_value_that_would_be_evaluated_at_one_remove_is_checked(script, tmp_path):
    keys = {"bash": script.replace("§", "$a.output")}
    assert (await run_node(keys, tmp_path, {"a": "3"})).output == "3"
    with pytest.raises(RuntallyError, match=r"\$a.output must be"):
        await run_node(keys, tmp_path, {"a": "x[$(touch ran)]"})


async def test_data_for_a_command_or_a_script_file_is_not_checked(tmp_path):
    script = "echo cat > s; bash s <<< $a.output; n=$(echo $a.output | wc -l); echo $((n))"
    outcome = await run_node({"bash": script}, tmp_path, {"a": "x[`y`]"})
    assert outcome.output == "x[`y`]\n1"


async def test_run_variables_are_values_too(tmp_path):
    folder = tmp_path / "it's a $(touch ran) folder"
    folder.mkdir()
    script = "echo $BASE_BRANCH > $ARTIFACTS_DIR/f; cat '$ARTIFACTS_DIR/f'; echo $BASE_BRANCH_OLD."
    outcome = await run_node(
        {"bash": script}, tmp_path, artifacts_dir=folder, base_branch="x;`touch ran`"
    )
    assert outcome.output == "x;`touch ran`\n."
    assert_nothing_ran(tmp_path)
