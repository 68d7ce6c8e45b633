from attnreg._cli import main

main()
