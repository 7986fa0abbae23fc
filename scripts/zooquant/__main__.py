from zooquant.commands import main

main()
