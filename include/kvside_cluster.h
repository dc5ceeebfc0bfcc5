/* Calls for a cluster of nodes. Part of libkvside: the rules at the top of kvside.h hold here too, and docs/cluster.md
 * says how nodes find each other. All but kvs_prefetch() need a sidecar with --listen.
 */
#ifndef KVSIDE_CLUSTER_H
#define KVSIDE_CLUSTER_H

#include "kvside.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Starts the pull that a lock of this query would, and returns without waiting for it. It holds nothing afterwards, and
 * goes on if this client ends. A lock that comes meanwhile shares the pull. */
KVS_API kvs_status kvs_prefetch(kvs_client* client, const kvs_query* query);

/* These three ask this node and all that it knows, for up to timeout_ms (0: the client's timeout). They set *json to
 * {"nodes": [...]}, with this node first; release it with kvs_free(). Each node has an "address", a "status", which is
 * "ok" or another kvs_status_name(), and an "error". A node that fails does not fail the call. */

/* A node that is ok has "stats", as in kvs_report(). */
KVS_API kvs_status kvs_cluster_stats(kvs_client* client, uint32_t timeout_ms, char** json);
/* A node that is ok has "found": text with a 1 or a 0 for each key. */
KVS_API kvs_status kvs_cluster_where(kvs_client* client, kvs_namespace* space, const kvs_bytes* keys, size_t key_count,
                                     uint32_t timeout_ms, char** json);
/* A node that is ok has "removed". key_file is the path of an operator's key, which only this process reads; a node
 * obeys if its --operator names that key. */
KVS_API kvs_status kvs_cluster_flush(kvs_client* client, kvs_namespace* space, const char* key_file,
                                     uint32_t timeout_ms, char** json);

/* Has this node and the one at `peer` (HOST:PORT) read up to 64 MiB from each other at the same time, on the path of a
 * pull. Neither cache changes. *json is as above, with those two nodes. One that is ok has the "transport" and the
 * "paths" that it read by, and the "bytes" and "bytes_per_second" that it got. */
KVS_API kvs_status kvs_cluster_probe(kvs_client* client, const char* peer, uint32_t timeout_ms, char** json);

/* Hands over a quarter of the arena's size. */
#define KVS_DRAIN_DEFAULT UINT64_MAX

/* From now on the node refuses new objects and tickets with KVS_DENIED and pulls nothing, but serves what it has. It
 * gives up to bytes_max of its hottest prefixes to its peers, within timeout_ms (0: one minute). objects and bytes are
 * NULL, or get what peers have taken, also after a failure, which leaves the node draining. */
KVS_API kvs_status kvs_drain(kvs_client* client, uint64_t bytes_max, uint32_t timeout_ms, uint64_t* objects,
                             uint64_t* bytes);
/* Undoes that, as a restart of the sidecar does. */
KVS_API kvs_status kvs_resume(kvs_client* client);

#ifdef __cplusplus
}
#endif

#endif /* KVSIDE_CLUSTER_H */
