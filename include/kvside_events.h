/* Follows which keys a node holds. Part of libkvside: the rules at the top of kvside.h hold here too, and
 * docs/events.md has an example.
 *
 * Applied in order to a set of (namespace, key), the events make it equal to what kvs_list() would visit. The library
 * replays what a slow reader has missed, and where it cannot, it says so and starts again.
 */
#ifndef KVSIDE_EVENTS_H
#define KVSIDE_EVENTS_H

#include "kvside.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum kvs_event_kind {
  KVS_EVENT_STORED = 1,  /* Add the key. Before KVS_EVENT_SYNCED, the set may have it already. */
  KVS_EVENT_REMOVED = 2, /* Drop the key. Before KVS_EVENT_SYNCED, the set may lack it. */
  KVS_EVENT_FLUSHED = 3, /* Drop every key of the namespace. */
  KVS_EVENT_RESET = 4,   /* Drop everything: this is the start, the sidecar has restarted, or too much was missed. */
  KVS_EVENT_SYNCED = 5,  /* The snapshot that follows each reset is complete. */
  KVS_EVENT_ON_DISK = 6  /* Only the disk has the key, until it is stored again. Needs KVS_SUBSCRIBE_TIERS. */
} kvs_event_kind;

typedef enum kvs_event_cause {
  KVS_CAUSE_NONE = 0,    /* Of a reset and of its end. */
  KVS_CAUSE_REQUEST = 1, /* A commit, a remove or a flush. */
  KVS_CAUSE_PULL = 2,    /* It was fetched. */
  KVS_CAUSE_EVICTION = 3,
  KVS_CAUSE_EXPIRY = 4,
  KVS_CAUSE_SNAPSHOT = 5 /* It was there already. */
} kvs_event_cause;

typedef struct kvs_event {
  kvs_event_kind kind;
  kvs_event_cause cause;
  kvs_bytes space;  /* The namespace's name, or empty. */
  kvs_bytes key;    /* Empty unless it was stored, removed or moved. */
  kvs_bytes parent; /* Of a stored key: the one before it in its chain, if the node holds that. */
  uint64_t size;
} kvs_event;

/* Leaves out the snapshots, and KVS_EVENT_SYNCED. After a reset, look up the keys that matter. */
#define KVS_SUBSCRIBE_CHANGES_ONLY 1U
/* Adds KVS_EVENT_ON_DISK. Any other key that is stored is in the arena. */
#define KVS_SUBSCRIBE_TIERS 2U

typedef struct kvs_subscription kvs_subscription;

/* Follows these namespaces, or with a space_count of 0 all. No change after its return goes unnoticed. The client must
 * outlive the subscription, which one thread at a time may use. On failure *out is NULL. */
KVS_API kvs_status kvs_subscribe(kvs_client* client, kvs_namespace* const* spaces, size_t space_count, uint32_t flags,
                                 kvs_subscription** out);
/* Waits up to wait_ms for events, and gives some, or none. They are valid until the next call. While none come, it asks
 * the sidecar twice a second, so it returns KVS_TIMEOUT if that is down. The subscription stays usable. */
KVS_API kvs_status kvs_next_events(kvs_subscription* subscription, uint32_t wait_ms, const kvs_event** events,
                                   size_t* count);
/* NULL is allowed. */
KVS_API void kvs_unsubscribe(kvs_subscription* subscription);

#ifdef __cplusplus
}
#endif

#endif /* KVSIDE_EVENTS_H */
