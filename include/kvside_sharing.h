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

#ifdef __cplusplus
}
#endif

#endif /* KVSIDE_SHARING_H */
