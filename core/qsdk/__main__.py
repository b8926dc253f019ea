from qsdk._cli import main

main()
