from txstore.cli import main

main()
