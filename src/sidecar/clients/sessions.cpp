#include "sidecar/clients/sessions.h"

namespace kvside {

void Session::note_released(uint64_t id) {
  if (id > floor_) released_.insert(released_.end(), id);
  if (released_.size() > kReleasedMax) floor_ = released_.extract(released_.begin()).value();
}

Sessions::Sessions(Records& records, const Holds& holds, const Fd& lock_file)
    : labels_(records.sessions()), holds_(holds), lock_file_(lock_file) {
  for (SessionRecord& label : labels_) {
    if (label.id == 0) continue;
    if (label.id >= kPeerOwner || !sessions_.emplace(label.id, Session()).second) {
      label.id = 0;
    } else {
      sessions_[label.id].label = &label;
    }
  }
  check_all();
}

void Sessions::open(uint64_t id, uint64_t pid, std::string_view name, uint64_t unix_ms) {
  if (sessions_.contains(id)) return;
  if (id == kSidecarByte || id >= kPeerOwner || ended.contains(id) || !is_byte_locked(lock_file_, id)) {
    throw Error(KVS_NO_SESSION, "nobody holds the lock of session {}; mount the sidecar's whole directory", id);
  }
  if (sessions_.size() == labels_.size()) check_all();
  const auto label = std::ranges::find(labels_, 0, &SessionRecord::id);
  if (label == labels_.end()) throw Error(KVS_LIMIT, "the sidecar is at its limit of {} sessions", kSessionsMax);
  *label = {.opened_unix_ms = unix_ms, .pid = pid};
  name.copy(label->name.data(), label->name.size());
  fault("session.filled");
  publish(label->id, id);
  sessions_[id].label = &*label;
}

void Sessions::close(uint64_t id) {
  if (const auto session = sessions_.extract(id)) publish(session.mapped().label->id, 0);
  fault("session.closed");
  if (holds_.owners().contains(id)) ended.insert(id);
}

Session* Sessions::find(uint64_t id) {
  const auto found = sessions_.find(id);
  return found != sessions_.end() ? &found->second : nullptr;
}

Session& Sessions::of(const Request& request) {
  Session* session = find(request.session);
  if (session == nullptr) throw Error(KVS_NO_SESSION, "there is no session {}; send hello first", request.session);
  return *session;
}

HoldId Sessions::new_hold(const Request& request) {
  if (request.id == 0) throw Error(KVS_INVALID, "{} needs an id above 0", request.verb);
  const Session& session = of(request);
  const HoldId id{request.session, request.id};
  const auto hold = holds_.all().find(id);
  if (hold == holds_.all().end()) {
    if (!session.has_released(id.id)) return id;
    throw Error(KVS_STALE, "the session has released {} or many later ids; use a new one", id.id);
  }
  if (const std::string_view verb = hold->second.verb; !verb.empty() && verb != request.verb)
    throw Error(KVS_INVALID, "the id {} is in use, by a {}", id.id, verb);
  return id;
}

void Sessions::check_holders() {
  for (const auto& [owner, counts] : holds_.owners()) {
    if (owner != kNodeOwner && owner < kPeerOwner && !is_byte_locked(lock_file_, owner)) close(owner);
  }
}

void Sessions::check_all() {
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    if (const uint64_t id = (next++)->first; !is_byte_locked(lock_file_, id)) close(id);
  }
  check_holders();
}

}  // namespace kvside
