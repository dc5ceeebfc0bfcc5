/* libkvside: the client of a kvside sidecar. Plain C99.
 *
 * Rules that hold for every call:
 *  - A call returns a kvs_status. After a failure, kvs_last_error() names the cause.
 *  - A client may be shared between threads, and one thread's wait never blocks another's call. Only kvs_close()
 *    must run alone.
 *  - A call that asks the sidecar waits at most the client's timeout, also while the sidecar restarts, and then
 *    returns KVS_TIMEOUT. A call that failed leaves nothing held, and the client stays usable.
 *  - Leases and reservations, and their pointers, outlive a restart of the sidecar. A client has up to 65,536.
 *  - Arguments are borrowed only for the length of the call.
 *  - A struct that begins with struct_size grows only at its end. Zero it, and set struct_size to its sizeof.
 *  - The child of a fork() inherits no lease and no pointer into the arena. Its old clients return KVS_FORKED,
 *    and it may connect anew.
 *
 * The rest of the library is in kvside_cluster.h, kvside_events.h, kvside_handoff.h and kvside_sharing.h.
 */
#ifndef KVSIDE_H
#define KVSIDE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVS_API __attribute__((visibility("default")))

#define KVS_KEY_BYTES_MAX 64
#define KVS_NAMESPACE_BYTES_MAX 1024
#define KVS_LAYOUT_BYTES_MAX 1024
#define KVS_KEYS_MAX 65536     /* Keys in one call. */
#define KVS_RANKS_MAX 256      /* Namespaces in one query. */
#define KVS_OBJECTS_MAX 262144 /* Keys times namespaces in one query. */
#define KVS_DERIVED_KEY_BYTES 32
#define KVS_LAYERS_MAX 4096
#define KVS_TENSORS_MAX 256   /* In one layer. */
#define KVS_RANGES_MAX 262144 /* Byte ranges that one side of a transfer has in one layer. */
#define KVS_LINKS_MAX 512

typedef enum kvs_status {
  KVS_OK = 0,
  KVS_RUNNING = 1,          /* The task has not ended. */
  KVS_EXISTS = 2,           /* The key is already stored, and keeps its bytes; or the name is taken. */
  KVS_NOT_FOUND = 3,        /* No such lease, reservation, cache, task or queue. A lock's miss is no error. */
  KVS_NO_ROOM = 4,          /* The arena or the namespace's quota is too small, or what could make room is held. */
  KVS_TIMEOUT = 5,          /* No answer before the deadline. */
  KVS_INVALID = 6,          /* A wrong argument or a malformed message. */
  KVS_LIMIT = 7,            /* Past a stated limit. */
  KVS_LAYOUT_MISMATCH = 8,  /* The namespace holds another layout. */
  KVS_VERSION_MISMATCH = 9, /* The two sides share no protocol or format version. */
  KVS_STALE = 10,           /* The namespace was flushed, or the arena wiped, in the meantime. */
  KVS_FORKED = 11,          /* The client belongs to the parent of this process. */
  KVS_PEER_FAILED = 12,     /* A peer went away or fell silent. */
  KVS_CORRUPT = 13,         /* Bytes did not match their checksum. */
  KVS_SYSTEM = 14,          /* The operating system refused. */
  KVS_NO_SESSION = 15,      /* The sidecar cannot see this session's lock. */
  KVS_CANCELLED = 16,       /* The task was stopped on request. */
  KVS_DENIED = 17,          /* A node's role, its draining, or a queue's grants do not allow it. */
  KVS_FULL = 18,            /* The queue is at its depth. */
  KVS_DECLINED = 19         /* A key of a KVS_BATCH_OPTIONAL was not worth its room. No call returns this. */
} kvs_status;

/* The library's version, such as "0.2.0". */
KVS_API const char* kvs_version(void);
/* A short name, such as "no room". Never NULL. */
KVS_API const char* kvs_status_name(kvs_status status);
/* One line on this thread's last failed call, valid until its next call. Never NULL. */
KVS_API const char* kvs_last_error(void);

typedef struct kvs_client kvs_client;
typedef struct kvs_namespace kvs_namespace;
/* Names a reservation, a cache, a task, or a lock's task and its lease. Never 0, never reused by a client. */
typedef uint64_t kvs_id;

typedef struct kvs_bytes {
  const void* data;
  size_t size;
} kvs_bytes;

/* ---- Sessions ---- */

/* Maps every page of the arena at once (about 0.1 s a GiB), rather than each range when it is first handed out. */
#define KVS_CONNECT_PREFAULT 1U
/* Opens the session only when a call needs one. Reports need none, so they work at the limit of 1,024 sessions. */
#define KVS_CONNECT_LAZY 2U
/* Maps no page of a lease ahead of its use: for a process that reads few of the objects that it locks, or none. */
#define KVS_CONNECT_SPARSE 4U

typedef struct kvs_options {
  uint32_t struct_size;
  uint32_t flags;        /* KVS_CONNECT_* */
  uint32_t timeout_ms;   /* The deadline of each call. 0 selects 5,000. */
  uint32_t copy_threads; /* The most threads that one large put, commit or read uses. 0 selects up to 4. */
  const char* name;      /* Shown to the operator, cut to 64 bytes. NULL selects the program's name. */
} kvs_options;

/* Attaches to the sidecar in dir, waiting for it to start if need be. A NULL dir selects $KVSIDE_DIR, else
 * /dev/shm/kvside; options may be NULL. On failure *out is NULL. This and any later call return KVS_DENIED if another
 * user could have planted the sidecar: docs/security.md has the rule. */
KVS_API kvs_status kvs_connect(const char* dir, const kvs_options* options, kvs_client** out);
/* Releases all that the client holds; its pointers into the arena become invalid. NULL is allowed. */
KVS_API void kvs_close(kvs_client* client);
/* Succeeds when the sidecar's request loop answers. */
KVS_API kvs_status kvs_ping(kvs_client* client);
/* Asks for this client's puts, reservations and caches to lie on that NUMA node, or with -1 anywhere. What the sidecar
 * later pulls into their namespaces goes there too. It is a wish, which needs kvsided --numa-nodes. */
KVS_API kvs_status kvs_set_numa_node(kvs_client* client, int node);

/* ---- Namespaces and keys ---- */

/* Opens the namespace name, which says what the bytes mean: weights, shard, adapter, tenant. layout describes
 * their form, such as "bf16 layers=32 block=256". The first layout given stays until the namespace is flushed,
 * and any other is KVS_LAYOUT_MISMATCH, here and in later calls. NULL or "" matches any layout and sets none.
 * A sidecar has room for 4,095 namespaces. From 3,839 on, a new one evicts the one that has been idle for longest, with
 * its objects and its layout, but none that has terms, a pin, a retention or a writer. */
KVS_API kvs_status kvs_open_namespace(kvs_client* client, const char* name, const char* layout, kvs_namespace** out);
/* Frees the handle, before or after its client is closed. Objects and leases stay. NULL is allowed. */
KVS_API void kvs_close_namespace(kvs_namespace* space);

/* Writes one key of KVS_DERIVED_KEY_BYTES to keys for each whole chunk of tokens: token_count / chunk_tokens of
 * them. Each depends on all tokens before it and on seed, which is empty, a salt, or the last key of a chain to
 * continue. The same on every machine; docs/protocol.md has the formula and test vectors. */
KVS_API kvs_status kvs_derive_keys(kvs_bytes seed, const uint32_t* tokens, size_t token_count, size_t chunk_tokens,
                                   uint8_t* keys);
/* The CRC32C of the bytes, as in kvs_object.checksum. */
KVS_API uint32_t kvs_checksum(const void* data, size_t size);

/* ---- Storing ---- */

/* An object whose key ends so is never written to the object store. */
#define KVS_PRIVATE_KEY_ENDING "/kvs-private"

/* The keys are unrelated. Otherwise each is the parent of the next, and eviction takes children first. */
#define KVS_BATCH_UNCHAINED 1U
/* The caller can do without these objects, so a full sidecar may decline those that promise fewer hits than what they
 * would evict. Once a key is KVS_DECLINED, so are the new keys after it, and the call still succeeds. Leave the flag
 * out for objects that you will read, pin, send or hand off. */
#define KVS_BATCH_OPTIONAL 2U

typedef struct kvs_batch {
  uint32_t struct_size;
  uint32_t flags; /* KVS_BATCH_* */
  kvs_namespace* space;
  const kvs_bytes* keys;
  size_t key_count;
  kvs_bytes parent; /* The key before keys[0] in its chain, or empty. */
} kvs_batch;

typedef struct kvs_slot {
  void* data;        /* Where to write, aligned to 64 bytes. NULL unless status is KVS_OK. */
  kvs_status status; /* KVS_OK, KVS_EXISTS, KVS_NO_ROOM or KVS_DECLINED. */
} kvs_slot;

/* Reserves sizes[i] bytes for each key that is not stored yet, and fills slots[i]. It evicts, but never waits for
 * room: once a key finds none, so do the new keys after it. If that leaves nothing to write, the call itself
 * returns KVS_NO_ROOM. After KVS_OK, write inside the slots and end with kvs_commit() or kvs_abort(), even if every
 * key exists or is declined. */
KVS_API kvs_status kvs_reserve(kvs_client* client, const kvs_batch* batch, const size_t* sizes, kvs_slot* slots,
                               kvs_id* reservation);
/* Checksums the slots and makes them objects. statuses is NULL or has one entry a key: as in the slot, or
 * KVS_EXISTS where another writer came first. The reservation and its pointers end whatever the result. After
 * KVS_STALE nothing is stored, and after KVS_TIMEOUT each key is stored whole or not at all. */
KVS_API kvs_status kvs_commit(kvs_client* client, kvs_id reservation, kvs_status* statuses);
/* Gives the space back. The reservation ends whatever the result. */
KVS_API kvs_status kvs_abort(kvs_client* client, kvs_id reservation);
/* The same without a round trip, as kvs_unlock_async(). */
KVS_API kvs_status kvs_abort_async(kvs_client* client, kvs_id reservation);
/* Reserves, copies values[i] in, and commits. Returns KVS_NO_ROOM if any key found none; the keys before it are
 * stored. statuses is as in kvs_commit(), and is filled after KVS_OK and KVS_NO_ROOM. */
KVS_API kvs_status kvs_put(kvs_client* client, const kvs_batch* batch, const kvs_bytes* values, kvs_status* statuses);

/* ---- Reading ---- */

#define KVS_QUERY_EACH 1U   /* Take each object by itself, rather than the longest prefix. */
#define KVS_QUERY_LOCAL 2U  /* Ask neither a peer nor the object store. */
#define KVS_QUERY_PEEK 4U   /* Leave the eviction order and the hit counters alone. */
#define KVS_QUERY_RAM 8U    /* Ask only the arena. */
#define KVS_QUERY_PEERS 16U /* Have a lookup cover peers and the object store too, as a lock does anyway. */

/* A key hits when all the namespaces hold it. Answers for single objects are arrays in which key k of namespace n
 * has the index k * space_count + n. */
typedef struct kvs_query {
  uint32_t struct_size;
  uint32_t flags;               /* KVS_QUERY_* */
  kvs_namespace* const* spaces; /* One, or one for each rank of a sharded model. */
  size_t space_count;
  const kvs_bytes* keys;
  size_t key_count;
  uint64_t timeout_ms; /* How long a lock may spend on peers and the disk. 0 selects the client's timeout. */
} kvs_query;

/* Counts the leading keys that hit on this node, or with KVS_QUERY_EACH all that do. found is NULL, or gets 1 for
 * each object that a local lock would take, and 0 for the rest. It is a hint: it locks nothing and moves no counter.
 * It reads shared memory, and asks the sidecar only when that is not possible, as once after a restart or a flush.
 * With a disk tier it also asks if some key is not in RAM, unless it has KVS_QUERY_RAM. A prefix query with no found
 * may have any number of keys.
 * With KVS_QUERY_PEERS it also counts what a lock could pull, and pulls nothing. It then waits for peers up to the
 * query's timeout, and at most half of the client's. Its misses count as those of a lock, unless it has KVS_QUERY_PEEK.
 */
KVS_API kvs_status kvs_lookup(kvs_client* client, const kvs_query* query, size_t* hits, uint8_t* found);

/* Locks what the arena holds, and starts to pull the rest from the disk, peers and the object store.
 * Returns after one round trip. After KVS_OK, read the outcome with kvs_result() and end the lease with an unlock, even
 * if nothing hit. Of a prefix past KVS_KEYS_MAX or KVS_OBJECTS_MAX it takes the keys that fit; if they all hit, the
 * shortfall is KVS_LIMIT. */
KVS_API kvs_status kvs_lock(kvs_client* client, const kvs_query* query, kvs_id* lease);

#define KVS_OBJECT_PULLED 1U            /* It came from a peer for this lock. */
#define KVS_OBJECT_FROM_DISK 2U         /* Or from this node's disk. */
#define KVS_OBJECT_FROM_OBJECT_STORE 4U /* Or from the object store that the nodes share. */

typedef struct kvs_object {
  const void* data; /* Read-only and unchanging until it is unlocked. NULL for a miss. */
  size_t size;
  uint32_t checksum;
  uint32_t flags; /* KVS_OBJECT_* */
} kvs_object;

typedef struct kvs_lock_result {
  uint32_t struct_size;
  /* KVS_OK, or why a peer's or the disk's objects are missing: KVS_NO_ROOM, KVS_TIMEOUT, KVS_PEER_FAILED, KVS_CORRUPT,
   * KVS_LAYOUT_MISMATCH, KVS_LIMIT or KVS_STALE. What did hit is good all the same. */
  kvs_status shortfall;
  const kvs_object* objects; /* key_count * space_count entries, owned by the lease. */
  size_t key_count;          /* Leading keys whose entries are final: hits, or with KVS_QUERY_EACH at last all. */
  size_t space_count;
  size_t hits;
  size_t peer_hits; /* Those of the hits that needed a peer. */
  size_t disk_hits; /* And those that needed only the disk. */
} kvs_lock_result;

#define KVS_ALL SIZE_MAX

/* Waits up to wait_ms until at_least leading keys are final (KVS_ALL: until the task ends), and fills *result.
 * Returns KVS_OK if the task has ended, which it does by its deadline, and otherwise KVS_RUNNING. With a wait_ms
 * of 0 it polls. It costs no round trip, and may be called until the lease ends. */
KVS_API kvs_status kvs_result(kvs_client* client, kvs_id lease, size_t at_least, uint32_t wait_ms,
                              kvs_lock_result* result);
/* Copies each of these objects, which the caller holds, to targets[i], and checks its checksum on the way. Misses are
 * skipped. Large copies use several threads and bypass the CPU's cache. It returns KVS_CORRUPT as kvs_verify()
 * does, and the targets of the good objects are then filled all the same. */
KVS_API kvs_status kvs_read(kvs_client* client, const kvs_object* objects, size_t count, void* const* targets);
/* Checks these objects, which the caller holds, against their checksums in place. Misses pass. statuses is NULL, or
 * gets KVS_OK or KVS_CORRUPT for each. KVS_CORRUPT names the first bad object. The library has then told the sidecar,
 * which has checked the bad objects again and dropped its copies: the disk, a peer or the next put supplies good ones.
 */
KVS_API kvs_status kvs_verify(kvs_client* client, const kvs_object* objects, size_t count, kvs_status* statuses);
/* A descriptor for an event loop, owned by the client; do not read it. It is readable for as long as some lease
 * or task has news that kvs_result() or kvs_progress() has not reported: more that is final, or its end. */
KVS_API kvs_status kvs_event_fd(kvs_client* client, int* fd);
/* Writes up to capacity of the ids that have such news, and their number to *count. */
KVS_API kvs_status kvs_changed(kvs_client* client, kvs_id* ids, size_t capacity, size_t* count);

/* Ends the lease, and its task if that still runs. The lease ends whatever the result; a second unlock returns
 * KVS_NOT_FOUND. */
KVS_API kvs_status kvs_unlock(kvs_client* client, kvs_id lease);
/* The same without a round trip: the sidecar learns of it with the client's next call, or within milliseconds. */
KVS_API kvs_status kvs_unlock_async(kvs_client* client, kvs_id lease);
/* Releases the keys at these indices of the query, in all its namespaces; their entries become misses. Each must be
 * final. The lease itself stays, with its counts. After KVS_TIMEOUT the keys may stay held until it ends. */
KVS_API kvs_status kvs_unlock_keys(kvs_client* client, kvs_id lease, const size_t* indices, size_t count);

/* Names a lease to other clients of the same sidecar. Send it to them by any means. */
typedef struct kvs_lease_token {
  uint64_t session;
  uint64_t lease;
} kvs_lease_token;

KVS_API kvs_status kvs_share(kvs_client* client, kvs_id lease, kvs_lease_token* token);
/* Takes a lease of this client's own on what the named lease holds now; it outlives the original. Returns
 * KVS_NOT_FOUND if that has ended, and KVS_RUNNING, with no lease, while its task runs. Check each object's data:
 * a prefix has gaps where its owner unlocked keys, or where a restart of the sidecar cut its pull short. */
KVS_API kvs_status kvs_join(kvs_client* client, kvs_lease_token token, kvs_id* lease);

/* ---- The arena as a whole, for those who register it with a device ---- */

/* Two views of the same bytes. Objects lie in the first and slots in the second. */
typedef struct kvs_mapping {
  const void* readable;
  void* writable;
  size_t size;
} kvs_mapping;

/* Gives the mapping that a lease, reservation or cache points into, or for an id of 0 the newest: a client maps the
 * arena anew after a wipe or a change of size. It stays mapped until it is released. It costs no round trip, and locks
 * nothing.
 */
KVS_API kvs_status kvs_hold_mapping(kvs_client* client, kvs_id id, const kvs_mapping** out);
/* Before or after its client is closed. NULL is allowed. */
KVS_API void kvs_release_mapping(const kvs_mapping* mapping);
/* A third view of a held mapping's bytes, for reading and writing, into which no object or slot points. Register this
 * one with a device: CUDA refuses another library's copy of a range that lies in two registrations. NULL for NULL. */
KVS_API void* kvs_device_view(const kvs_mapping* mapping);

/* ---- Paged caches ---- */

/* Block b of tensor t of layer l begins at ((l * tensors + t) * blocks + b) * block_bytes. A contiguous cache is one
 * whose blocks are the rows of a batch. */
typedef struct kvs_cache_layout {
  uint32_t struct_size;
  uint32_t flags; /* 0 */
  uint32_t layers;
  uint32_t tensors; /* In each layer, such as 2 for keys and values. */
  uint64_t blocks;
  uint64_t block_bytes;
} kvs_cache_layout;

/* Takes mutable memory from the arena, evicting if need be, and publishes it to peers under a name of up to 64 bytes.
 * Its bytes start undefined. It outlives a restart of the sidecar, and ends with the session; a flush only
 * unpublishes it. Returns KVS_EXISTS if the namespace has a cache of that name. */
KVS_API kvs_status kvs_create_cache(kvs_client* client, kvs_namespace* space, const char* name,
                                    const kvs_cache_layout* layout, void** data, kvs_id* cache);
/* The cache and its pointer end whatever the result. Transfers that have begun keep the memory until they end. */
KVS_API kvs_status kvs_destroy_cache(kvs_client* client, kvs_id cache);

/* ---- Transfers: docs/transfers.md has examples ---- */

/* Part of a block or an object: `count` runs of `size` bytes, the first at `offset`, and each `stride` after the last.
 * A size of 0 is all from the offset on, and a count of 0 is 1. */
typedef struct kvs_slice {
  uint64_t offset;
  uint64_t size;
  uint64_t count;
  uint64_t stride;
} kvs_slice;

/* The source or the destination of a transfer: some memory, and pieces of it.
 *
 * A piece of a cache is a block, in every tensor of every layer of the range. Any other piece is an object or a slot.
 * Opposite a cache, its bytes are that block's, layer after layer and tensor after tensor. */
typedef struct kvs_side {
  uint32_t struct_size;
  uint32_t flags; /* 0 */

  /* The memory is exactly one of id, keys, cache and receive. All but id need space. */
  const char* peer;      /* The HOST:PORT that the other sidecar listens on, or NULL for this node. */
  kvs_id id;             /* A cache, reservation or lease of this client. The only destination on this node. */
  kvs_namespace* space;  /* Its layout is checked at the peer. */
  const kvs_bytes* keys; /* Stored objects, as a source. */
  size_t key_count;
  const char* cache;   /* A published cache, as a source. */
  const char* receive; /* An open receive task. The only destination at a peer. */

  /* Indices of blocks, or of keys or slots. A cache needs them; otherwise none selects all. A source may repeat one. */
  const uint32_t* blocks;
  size_t block_count;
  const kvs_slice* slices; /* None for whole pieces, one for all, or one each. */
  size_t slice_count;
  uint32_t first_layer;
  uint32_t layer_count; /* 0 selects all from first_layer on. */
} kvs_side;

/* For a push from a cache: each layer leaves when kvs_ready() says so. */
#define KVS_TRANSFER_STREAMED 1U

typedef struct kvs_transfer_options {
  uint32_t struct_size;
  uint32_t flags;      /* KVS_TRANSFER_* */
  uint64_t timeout_ms; /* For the whole task. 0 selects the client's timeout. */
} kvs_transfer_options;

/* Copies bytes: a pull if the source is at a peer, a push if the destination is, and otherwise a local copy. Piece i
 * goes to piece i, which must be as large; or one side has a single piece, as large as all of the other's together.
 * Everything is checked before a byte moves, a source's objects against their checksums too. Bytes that cross the
 * network have a checksum of their own. Either kind of damage fails the task with KVS_CORRUPT. options may be NULL.
 *
 * The task's items are the layers of the side on this node (of a local copy, the destination) if that is a cache, and
 * otherwise its pieces. An item that is KVS_OK is visible at the destination; any other may be partly written. Leave
 * both sides' pieces alone until their item is KVS_OK or the task has ended; a push's destination, until its receive
 * says so.
 *
 * With a NULL task, this call and kvs_push() wait for the end, and return its status. If the sidecar is alive but
 * stopped past the deadline, that is KVS_RUNNING, and the pieces may yet be written: free them rather than reuse them.
 * Otherwise they return after one round trip, and after KVS_OK the task must be given to kvs_finish(). */
KVS_API kvs_status kvs_transfer(kvs_client* client, const kvs_side* source, const kvs_side* destination,
                                const kvs_transfer_options* options, kvs_id* task);
/* Says that the first `layers` layers of a streamed push are written, counted from its first_layer. */
KVS_API kvs_status kvs_ready(kvs_client* client, kvs_id task, size_t layers);
/* Opens these pieces of a cache or reservation to pushes that give this name, of up to 64 bytes. Use a name once, such
 * as a request's id. A push selects among the pieces with the same indices, and what it leaves out it takes from here.
 * The task ends when every byte has come exactly once, by up to 1,024 pushes, or when one of them fails. */
KVS_API kvs_status kvs_receive(kvs_client* client, const char* name, const kvs_side* destination,
                               const kvs_transfer_options* options, kvs_id* task);
/* Has the peer store the objects that a local lock of the query would take. The task's items are the keys. */
KVS_API kvs_status kvs_push(kvs_client* client, const kvs_query* query, const char* peer, kvs_id* task);

/* ---- Tasks ---- */

typedef struct kvs_task_result {
  uint32_t struct_size;
  kvs_status status;          /* KVS_RUNNING, and at the end KVS_OK or why some item failed. */
  const kvs_status* statuses; /* One for each item, owned by the task. Read only the final ones. */
  size_t item_count;
  size_t final_count; /* Leading items that are final: all, once the task has ended. */
  const char* cause;  /* One line on the failure, or "". Owned by the task. */
} kvs_task_result;

/* Waits up to wait_ms until at_least leading items are final (KVS_ALL: until the task ends), and fills *result. So
 * layer n has come once final_count > n and statuses[n] is KVS_OK. Returns KVS_OK if the task has ended, well or not,
 * and otherwise KVS_RUNNING. With a wait_ms of 0 it polls. It costs no round trip. */
KVS_API kvs_status kvs_progress(kvs_client* client, kvs_id task, size_t at_least, uint32_t wait_ms,
                                kvs_task_result* result);
/* Waits up to wait_ms until at_least of the tasks have ended (1: any; KVS_ALL: all), and returns KVS_OK if they have,
 * and otherwise KVS_RUNNING. statuses is NULL, or gets the status of each task. */
KVS_API kvs_status kvs_wait(kvs_client* client, const kvs_id* tasks, size_t count, size_t at_least, uint32_t wait_ms,
                            kvs_status* statuses);
/* Asks the task to stop, and does not wait. It ends once its memory on this node is safe to reuse. */
KVS_API kvs_status kvs_cancel(kvs_client* client, kvs_id task);
/* Cancels the task if it runs, waits for its end, frees it, and returns its status. Only if the sidecar is alive but
 * does not answer, it returns KVS_RUNNING, and the task stays. */
KVS_API kvs_status kvs_finish(kvs_client* client, kvs_id task);

/* ---- Links and roles ---- */

#define KVS_UNLINK_FORCE 1U /* Fail the transfers on the link, rather than wait for them. */

/* Adds these sidecars, each a HOST:PORT, to those that locks ask, until the sidecar stops. It waits for all at once, up
 * to timeout_ms (0: the client's timeout), and returns the first failure. A link that failed is not kept. statuses is
 * NULL, or always gets one entry a peer. Transfers need no link: they open their own. */
KVS_API kvs_status kvs_link(kvs_client* client, const char* const* peers, size_t count, uint64_t timeout_ms,
                            kvs_status* statuses);
/* The reverse. A link takes no new work, and closes when what it has is done, even after KVS_TIMEOUT. */
KVS_API kvs_status kvs_unlink(kvs_client* client, const char* const* peers, size_t count, uint32_t flags,
                              uint64_t timeout_ms, kvs_status* statuses);
/* Sets the node's role to "prefill", "decode" or "both". Transfers and pushes between nodes never leave a decode node
 * and never enter a prefill node. Those that run go on, and locks are not affected. */
KVS_API kvs_status kvs_set_role(kvs_client* client, const char* role);

/* ---- Housekeeping, on this node only ---- */

/* Removes the keys; those who hold them keep the bytes until they unlock. removed may be NULL. Here and in
 * kvs_flush() it can count too few if the sidecar restarts during the call. */
KVS_API kvs_status kvs_remove(kvs_client* client, kvs_namespace* space, const kvs_bytes* keys, size_t key_count,
                              size_t* removed);
/* Removes every object of the namespace, those being written or pulled too, and forgets its layout. removed may be
 * NULL. */
KVS_API kvs_status kvs_flush(kvs_client* client, kvs_namespace* space, size_t* removed);

/* Returns 0 to go on. key is valid during the call, which may use the client. */
typedef int (*kvs_list_fn)(void* context, kvs_bytes key, size_t size, uint32_t checksum);
/* Visits, in no order, every object that stays in the namespace for the length of the call. One that moves between
 * the arena and a disk tier meanwhile may come twice, or not at all. */
KVS_API kvs_status kvs_list(kvs_client* client, kvs_namespace* space, kvs_list_fn visit, void* context);

/* Sets *json to a report on topic: "stats", "namespaces", "sessions", "leases", "caches", "peers", "latencies" or
 * one of kvside_handoff.h; docs/protocol.md lists their fields. Release it with kvs_free(). */
KVS_API kvs_status kvs_report(kvs_client* client, const char* topic, char** json);
KVS_API void kvs_free(void* memory);

/* Sets the sidecar's log level to "debug", "info", "warning" or "error", until it stops. */
KVS_API kvs_status kvs_set_log_level(kvs_client* client, const char* level);

#ifdef __cplusplus
}
#endif

#endif /* KVSIDE_H */
