/* Lets several teams share a node. Part of libkvside: the rules at the top of kvside.h hold here too, and
 * docs/sharing.md gives the details.
 *
 * A quota, a time to live, a priority and a weight are a namespace's terms on this node. They apply to what it holds
 * already, and outlive a flush and a restart of the sidecar. The report on "namespaces" shows them.
 */
#ifndef KVSIDE_SHARING_H
#define KVSIDE_SHARING_H

#include "kvside.h"

#ifdef __cplusplus
extern "C" {
#endif

#define KVS_TENANTS_MAX 255 /* Namespaces that have terms. */
#define KVS_QUOTA_BYTES_MAX (UINT64_C(1) << 45)
#define KVS_WEIGHT_PERCENT_MAX 1000000
#define KVS_RETAIN_SECONDS_MAX 86400
#define KVS_RETENTION_NAME_BYTES_MAX 256
#define KVS_RETENTIONS_MAX 4096      /* In one namespace. */
#define KVS_RETAINED_KEYS_MAX 262144 /* In all retentions of one namespace. */

/* Bounds the bytes that the namespace takes, those being written included. At its quota it evicts its own objects, or
 * gets KVS_NO_ROOM. It is rounded up to 64, and 0 is no quota. */
KVS_API kvs_status kvs_set_quota(kvs_client* client, kvs_namespace* space, uint64_t bytes);
/* Removes each object that has been neither stored nor locked for this long, at most a second late. 0 is for ever. */
KVS_API kvs_status kvs_set_ttl(kvs_client* client, kvs_namespace* space, uint32_t seconds);
/* "low", "normal" or "high". Eviction takes the lowest that has an object to give. */
KVS_API kvs_status kvs_set_priority(kvs_client* client, kvs_namespace* space, const char* priority);
/* The compute that a hit saves for each byte, in percent of that in a namespace with no weight. Within a priority, the
 * learned policy multiplies the hits that it expects by this. 0 and 100 are no weight. */
KVS_API kvs_status kvs_set_weight(kvs_client* client, kvs_namespace* space, uint32_t percent);

/* Keeps those of the keys that this node holds from eviction and expiry, until they are unpinned, removed or flushed.
 * A pin belongs to no session, and outlives a restart. pinned is NULL, or gets how many of the keys have one now.
 * Pins can take a quarter of the arena, and of its objects: past that, it pins nothing and returns KVS_LIMIT. */
KVS_API kvs_status kvs_pin(kvs_client* client, kvs_namespace* space, const kvs_bytes* keys, size_t key_count,
                           size_t* pinned);
/* unpinned is NULL, or gets how many had a pin; too few, if the sidecar restarts during the call. */
KVS_API kvs_status kvs_unpin(kvs_client* client, kvs_namespace* space, const kvs_bytes* keys, size_t key_count,
                             size_t* unpinned);
/* As kvs_list(), for the objects that have a pin. */
KVS_API kvs_status kvs_list_pinned(kvs_client* client, kvs_namespace* space, kvs_list_fn visit, void* context);

/* Keeps the keys from eviction for so many seconds, under a name such as a conversation's. A second call with that name
 * adds keys, and never shortens the time. A key that the arena lacks is kept once it arrives. A retention belongs to no
 * session, and ends with a flush or a restart of the sidecar. retained is NULL, or gets how many of the keys are kept
 * now. A namespace can retain a quarter of the arena: past that or another bound, the call keeps what fits, sets
 * retained, and returns KVS_LIMIT. */
KVS_API kvs_status kvs_retain(kvs_client* client, kvs_namespace* space, const char* name, const kvs_bytes* keys,
                              size_t key_count, uint32_t seconds, size_t* retained);
/* Ends the retention, if there is one. Its objects, and those of these further keys, are then the first to be evicted,
 * but for those that other objects build on or that are still kept. Give parents first. released is NULL, or gets how
 * many keys the retention had. */
KVS_API kvs_status kvs_release(kvs_client* client, kvs_namespace* space, const char* name, const kvs_bytes* keys,
                               size_t key_count, size_t* released);
/* The same, but it removes all those objects from this node, as kvs_remove() does. */
KVS_API kvs_status kvs_invalidate(kvs_client* client, kvs_namespace* space, const char* name, const kvs_bytes* keys,
                                  size_t key_count, size_t* removed);

#ifdef __cplusplus
}
#endif

#endif /* KVSIDE_SHARING_H */
