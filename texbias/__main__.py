from texbias.cli.main import main

main()
