"""`--weights int4` is the better of the two formats of four bits."""

from bypath.backends.cpu.formats import int4n

FORMAT = int4n.FORMAT
