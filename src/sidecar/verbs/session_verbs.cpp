// The verbs that open and close a session, and the release of what a session holds.
#include "sidecar/verbs/verbs.h"

namespace kvside {
namespace {

// A hold costs about as much to release as this many entries do.
constexpr size_t kEntriesPerHold = 16;

void on_hello(const NodeParts& node, const Request& request, const Caller& caller) {
  const uint64_t version = negotiate(request);
  if (request.session != 0) node.sessions.open(request.session, request.pid, request.name, unix_ms());
  caller.reply({.version = version});
}

void on_ping(const NodeParts& /*node*/, const Request& /*request*/, const Caller& caller) { caller.reply({}); }

void on_close(const NodeParts& node, const Request& request, const Caller& caller) {
  if (node.sessions.find(request.session) != nullptr) node.sessions.close(request.session);
  release_ended_sessions(node);
  caller.reply({});
}

}  // namespace

bool release_hold(const NodeParts& node, HoldId id) {
  Hold* hold = node.store.holds.find(id);
  if (hold == nullptr) return false;
  node.manager.queues.releasing(*hold);
  node.store.holds.release(*hold);
  return true;
}

bool release_ended_sessions(const NodeParts& node) {
  std::set<uint64_t>& ended = node.sessions.ended;
  for (size_t released = 0; !ended.empty() && released < kEntriesPerSlice;) {
    if (const Hold* hold = node.store.holds.first_of(*ended.begin())) {
      released += kEntriesPerHold + hold->entries.size();
      release_hold(node, hold->id());
    } else {
      ended.erase(ended.begin());
    }
  }
  return !ended.empty();
}

void add_session_verbs(const NodeParts& node) {
  node.server.first = [&node](const Request& request, const Caller& /*caller*/) {
    for (const uint64_t id : request.release) {
      node.sessions.of(request).note_released(id);
      release_hold(node, {request.session, id});
    }
  };
  serve(node, "hello", on_hello);
  serve(node, "ping", on_ping);
  serve(node, "close", on_close);
}

}  // namespace kvside
