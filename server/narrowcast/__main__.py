from narrowcast.cli.main import main

main()
