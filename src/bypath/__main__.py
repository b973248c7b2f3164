"""`python -m bypath`, which is what torchrun and accelerate launch."""

from bypath.cli import main

if __name__ == "__main__":
    main()
