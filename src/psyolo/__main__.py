from psyolo.cli.main import main

main()
