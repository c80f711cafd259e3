from raydata_loaders.cli.main import main

main()
