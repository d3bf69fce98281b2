"""The KV cache: the one owner of cache memory, in three tiers and in slot files.

The tiers, quickest first:

    device  llama.cpp's own cache. It belongs to one worker.
    host    RAM, shared by the workers of one launcher (--cache-ram).
    disk    A folder, shared by any number of servers (--cache-dir).

The host and disk tiers are the *shared tiers*. They hold *entries*: a block of a sequence's cells,
a sequence's whole state, or a checkpoint. A *cell* holds the keys and values of one token.

Start at `KvManager` in manager.py, which is all that the slot loop calls.

    What it decides
        matching.py      which cache a new sequence starts from
        placing.py       putting that sequence in its slot
        eviction.py      which idle caches leave the device
        offloading.py    when a sequence is copied to the shared tiers
        erasing.py       what belongs to a conversation that is erased
    The device tier
        device.py        llama.cpp's sequence ids, and the operations on their cells
        cells.py         the count of cells in use
        prefix_index.py  finding the sequences that begin as a prompt does
        checkpoints.py   the places that a hybrid or sliding-window sequence can go back to
        packing.py       keeping running slots on consecutive ids
    Between the device and the shared tiers
        writing.py       copying entries out
        loading.py       copying entries in
        stored.py        a sequence's entries, and the longest stored prefix of a prompt
        shared.py        all shared tiers as one, with the threads that read and write them
        encodings.py     encoded images and audio, which are kept there too
    One shared tier
        store.py         adding, reading and evicting entries
        store_index.py   their index in SQLite
        host.py          their bytes in RAM
        disk.py          their bytes in files
        names.py         what an entry is called
        labels.py        which model made an entry
    Slot files (--slot-save-path)
        slot_folder.py   saving and restoring a slot
        slotfile.py      the file's format

To add a shared tier:

1. Implement `Blobs` of store.py, and build a `Store` on it, as host.py and disk.py do.
2. Add a member to `Tier` in protocol/results.py. Metrics and the request log take its name.
   The web console has a list of its own, in gateway/console/panels/cache.js.
3. Describe the tier in `WorkerSpec` (protocol/launch/spec.py), and create it in `CacheTiers`
   (gateway/control/launcher/tiers.py).
4. Open it in `SharedTiers.__init__`, in order of speed. What concerns only one tier is found by
   searching this package for `Tier.HOST` and `Tier.DISK`.
"""
