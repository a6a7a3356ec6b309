"""Python runs this as the server starts. It logs each block of shared memory that is filled with inputs."""

from narrowcast.workers.blocks import Blocks


def logged(method):
    def lend(self, size):
        if not self._writable:
            print("filled a block", flush=True)
        return method(self, size)

    return lend


Blocks.offer, Blocks.take = logged(Blocks.offer), logged(Blocks.take)
