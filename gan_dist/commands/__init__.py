"""The commands, which parse, call and print. `gan_dist.__path__` includes this folder, so each is `gan_dist.NAME`."""
