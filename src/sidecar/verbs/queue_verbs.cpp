// The verbs of docs/handoff.md. This file checks sessions and ids, and handoff/ticket_verbs.h does the rest.
#include "sidecar/handoff/ticket_verbs.h"
#include "sidecar/verbs/verbs.h"

namespace kvside {
namespace {

// A consumer that has restarted must get its dead predecessor's tickets before any later one.
Sliced on_take(const NodeParts& node, QueueVerbs& verbs, Caller caller) {
  const Request& request = caller.request();
  const Queue* queue = node.manager.queues.find(request.queue);
  if (queue != nullptr && queue->delivered != 0 && !queue->consumers.contains(request.session)) {
    node.sessions.check_holders();
    while (release_ended_sessions(node)) co_await kNextSlice;
  }
  verbs.take(node.sessions.new_hold(request), request, caller);
}

}  // namespace

void add_queue_verbs(const NodeParts& node, QueueVerbs& verbs) {
  const auto add = [&](std::string_view verb, void (QueueVerbs::*handler)(const Request&, const Caller&)) {
    node.server.serve(verb, [&node, &verbs, handler](const Request& request, const Caller& caller) {
      node.sessions.of(request);
      (verbs.*handler)(request, caller);
    });
  };
  add("create", &QueueVerbs::create);
  add("destroy", &QueueVerbs::destroy);
  add("mark", &QueueVerbs::mark);
  add("grant", &QueueVerbs::grant);
  add("bind", &QueueVerbs::bind);
  add("unbind", &QueueVerbs::bind);
  add("time", &QueueVerbs::time);
  add("ack", &QueueVerbs::ack);
  add("outcome", &QueueVerbs::outcome);
  node.server.serve("send", [&node, &verbs](const Request& request, const Caller& caller) {
    const HoldId id = node.sessions.new_hold(request);
    if (node.peers != nullptr) node.peers->role.check_takes_work();
    caller.finish(verbs.send(id, caller));
  });
  node.server.serve("take", [&node, &verbs](const Request& /*request*/, const Caller& caller) {
    caller.finish(on_take(node, verbs, caller));
  });
}

}  // namespace kvside
