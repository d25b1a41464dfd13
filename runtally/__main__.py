from runtally.cli import main

main()
