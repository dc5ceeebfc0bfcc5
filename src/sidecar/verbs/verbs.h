// The verbs that clients on this node may use. Each file of this folder adds some to the server's table.
#pragma once

#include "sidecar/monitor/node_parts.h"

namespace kvside {

class QueueVerbs;

void add_session_verbs(const NodeParts& node);
void add_lookup_verbs(const NodeParts& node);
void add_lock_verbs(const NodeParts& node);
void add_put_verbs(const NodeParts& node);
void add_removal_verbs(const NodeParts& node);
void add_sharing_verbs(const NodeParts& node);
void add_queue_verbs(const NodeParts& node, QueueVerbs& verbs);
void add_operator_verbs(const NodeParts& node);

inline void serve(const NodeParts& node, std::string_view verb,
                  void (*handler)(const NodeParts&, const Request&, const Caller&)) {
  node.server.serve(verb,
                    [&node, handler](const Request& request, const Caller& caller) { handler(node, request, caller); });
}
inline void serve(const NodeParts& node, std::string_view verb,
                  Sliced (*handler)(const NodeParts&, const Request&, Caller)) {
  node.server.serve(verb, [&node, handler](const Request& request, const Caller& caller) {
    caller.finish(handler(node, request, caller));
  });
}

// Ends a session's hold and its task, and puts its ticket back in the queue. Returns whether there was such a hold.
bool release_hold(const NodeParts& node, HoldId id);
// Releases one slice of what ended sessions held. Returns whether more is left.
bool release_ended_sessions(const NodeParts& node);

inline Millis bounded(uint64_t timeout_ms) { return Millis(std::min(timeout_ms, kTimeoutMsMax)); }

}  // namespace kvside
