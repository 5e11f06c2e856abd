"""The last import of the process that ranks fork from, so that no collection in a fork copies its heap."""

import gc

gc.freeze()
