from gcdbench.cli.main import main

main()
