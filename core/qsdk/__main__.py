from qsdk_command import main

if __name__ == "__main__":  # the whole-model benchmark spawns processes, which import this again
    main()
