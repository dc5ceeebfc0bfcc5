#include "client/client.h"

#include <boost/container/small_vector.hpp>

#include "base/checksum.h"
#include "base/parallel.h"

using namespace kvside;  // NOLINT(google-build-using-namespace)

namespace {

constexpr size_t kCopyThreadsDefault = 4;
// A thread takes some tens of microseconds to start, and about ten times that to copy this much.
constexpr size_t kBytesPerThreadLeast = size_t{4} << 20U;
// The sidecar ends a task at its deadline. This is how long the client waits to hear of that.
constexpr Millis kGrace{250};
// A sidecar that does not answer a close learns of it from the session's lock.
constexpr Millis kCloseWait{250};

std::span<kvs_namespace* const> spaces_of(const kvs_query& query) { return {query.spaces, query.space_count}; }
Keys keys_of(const kvs_query& query) { return {query.keys, query.key_count}; }
bool has_flag(const kvs_query& query, uint32_t flag) { return (query.flags & flag) != 0; }
bool asks_peers(const kvs_query& query) {
  return has_flag(query, KVS_QUERY_PEERS) && !has_flag(query, KVS_QUERY_LOCAL);
}

void mark_prefix(const kvs_query& query, size_t hits, uint8_t* found) {
  if (found == nullptr || has_flag(query, KVS_QUERY_EACH)) return;
  std::fill_n(std::fill_n(found, hits * query.space_count, 1), (query.key_count - hits) * query.space_count, 0);
}

}  // namespace

kvs_client::kvs_client(const std::string& directory, const kvs_options& options)
    : session(directory, options),
      copy_threads_(options.copy_threads != 0 ? options.copy_threads : kCopyThreadsDefault) {}

kvs_client::~kvs_client() {
  try {
    if (leases.empty() && tasks.empty() && reservations_.empty() && caches_.empty() && session.given_up().empty())
      return;
    Request request{.verb = "close"};
    session.ask(request, Clock::now() + std::min(session.timeout(), kCloseWait));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): see kCloseWait.
  }
}

Request kvs_client::request_for(std::string_view verb, std::span<kvs_namespace* const> spaces, Keys keys) {
  Request request{.verb = verb, .keys = {keys.begin(), keys.end()}};
  for (const kvs_namespace* space : spaces) {
    request.namespaces.push_back(as_bytes(space->name));
    request.layouts.push_back(as_bytes(space->layout));
  }
  return request;
}

Request kvs_client::request_for(std::string_view verb, const kvs_query& query) {
  Request request = request_for(verb, spaces_of(query), keys_of(query));
  request.each = has_flag(query, KVS_QUERY_EACH);
  request.ram = has_flag(query, KVS_QUERY_RAM);
  return request;
}

uint64_t kvs_client::time_for(uint64_t timeout_ms) const {
  return std::min(timeout_ms != 0 ? timeout_ms : session.timeout().count(), kTimeoutMsMax);
}

kvs_query kvs_client::part_of(const kvs_query& query, size_t first) {
  kvs_query part = query;
  part.keys += first;
  part.key_count = std::min(query.key_count - first, keys_max(query.space_count));
  return part;
}

size_t kvs_client::lookup(const kvs_query& query, uint8_t* found) {
  for (size_t hits = 0;;) {
    const kvs_query part = part_of(query, hits);
    const size_t more = lookup_part(part, found);
    hits += more;
    if (more < part.key_count || hits == query.key_count) return hits;
  }
}

size_t kvs_client::lookup_part(const kvs_query& query, uint8_t* found) {
  boost::container::small_vector<NamespaceId, 16> ids;
  for (const kvs_namespace* space : spaces_of(query)) ids.push_back(NamespaceId{space->id.load()});
  const std::shared_ptr<const View> view = session.view();
  const std::optional<size_t> hits =
      view->lookup({ids.data(), ids.size()}, keys_of(query), has_flag(query, KVS_QUERY_EACH), found);
  const bool looks_further = (view->has_disk() || asks_peers(query)) && !has_flag(query, KVS_QUERY_RAM);
  if (!hits || (*hits < query.key_count && looks_further)) return ask_lookup(query, found);
  mark_prefix(query, *hits, found);
  return *hits;
}

size_t kvs_client::ask_lookup(const kvs_query& query, uint8_t* found) {
  Request request = request_for("lookup", query);
  if ((request.remote = asks_peers(query))) {
    request.peek = has_flag(query, KVS_QUERY_PEEK);
    request.timeout_ms = std::min(time_for(query.timeout_ms), time_for(0) / 2 + 1);
  }
  const size_t marks = request.each ? query.key_count * query.space_count : 0;
  const Answer answer = session.call(std::move(request));
  const Reply& reply = answer.reply;
  if (reply.namespace_ids.size() != query.space_count || reply.count > query.key_count || reply.found.size() != marks) {
    throw Error(KVS_INVALID, "the sidecar's reply does not fit the lookup");
  }
  for (size_t rank = 0; rank < query.space_count; ++rank) query.spaces[rank]->id = reply.namespace_ids[rank];
  if (found != nullptr) std::ranges::copy(reply.found, found);
  mark_prefix(query, reply.count, found);
  return reply.count;
}

kvs_id kvs_client::lock(const kvs_query& query) {
  Request request = request_for("lock", part_of(query, 0));
  request.cut = request.keys.size() < query.key_count;
  request.local = has_flag(query, KVS_QUERY_LOCAL);
  request.peek = has_flag(query, KVS_QUERY_PEEK);
  request.timeout_ms = time_for(query.timeout_ms);
  return acquire(request, [&](const Answer& answer) {
    if (answer.reply.ranks != query.space_count) throw Error(KVS_INVALID, "the sidecar's reply does not fit the lock");
    const bool is_running = answer.reply.status == KVS_RUNNING;
    if (is_running) watcher.start();
    leases.add(request.id,
               {.keys = request.keys.size(),
                .deadline = Clock::now() + Millis(request.timeout_ms) + kGrace,
                .is_cut = request.cut},
               answer.reply, answer.view->arena);
    if (is_running) watcher.wake();
  });
}

kvs_id kvs_client::join(kvs_lease_token token) {
  Request request{.verb = "join", .target = token.lease, .owner = token.session};
  return acquire(request, [&](const Answer& answer) {
    if (answer.reply.status != KVS_OK) throw Error(KVS_RUNNING, "the lease is still pulling from a peer or the disk");
    leases.add(request.id, {.keys = answer.reply.count, .is_join = true}, answer.reply, answer.view->arena);
  });
}

size_t kvs_client::threads_for(size_t bytes) const { return std::min(copy_threads_, bytes / kBytesPerThreadLeast); }

void kvs_client::check(std::span<const kvs_object> objects, void* const* targets, kvs_status* statuses) {
  size_t bytes = 0;
  for (size_t i = 0; i < objects.size(); ++i) {
    if (targets != nullptr && targets[i] == nullptr && objects[i].size != 0)
      throw Error(KVS_INVALID, "target {} is NULL", i);
    bytes += objects[i].size;
  }
  std::vector<kvs_status> results(objects.size(), KVS_OK);
  parallel_for(objects.size(), threads_for(bytes), [&](size_t i) {
    const kvs_object& object = objects[i];
    if (object.data == nullptr) return;
    const uint32_t found = targets != nullptr ? copy_and_checksum(targets[i], object.data, object.size)
                                              : checksum(object.data, object.size);
    if (found != object.checksum) results[i] = KVS_CORRUPT;
  });
  if (statuses != nullptr) std::ranges::copy(results, statuses);
  std::set<const void*> damaged;
  for (size_t i = 0; i < objects.size(); ++i) {
    if (results[i] != KVS_OK) damaged.insert(objects[i].data);
  }
  if (damaged.empty()) return;
  throw Error(KVS_CORRUPT, "object {} does not match its checksum{}",
              std::ranges::find(results, KVS_CORRUPT) - results.begin(), report_damage(std::move(damaged)));
}

std::string kvs_client::report_damage(std::set<const void*> objects) {
  try {
    for (auto& [lease, entries] : leases.entries_at(std::move(objects))) {
      session.call({.verb = "verify", .target = lease, .indices = std::move(entries)});
    }
    return "";
  } catch (const Error& error) {
    return fmt::format(", and the sidecar may still have it: {}", error.what());
  }
}

void kvs_client::unlock(kvs_id lease) {
  leases.remove(lease);
  finish({.verb = "unlock", .target = lease});
}

void kvs_client::unlock_keys(kvs_id lease, std::span<const size_t> indices) {
  Request request{.verb = "unlock", .target = lease, .indices = leases.remove_keys(lease, indices)};
  if (request.indices.empty()) return;
  if (const Answer answer = session.ask(request); answer.reply.status != KVS_NOT_FOUND) answer.check();
}

std::shared_ptr<const Arena> kvs_client::arena_of(kvs_id id) {
  if (id == 0) return session.view()->arena;
  const std::scoped_lock guard(writable_mutex_);
  if (const auto cache = caches_.find(id); cache != caches_.end()) return cache->second;
  const auto found = reservations_.find(id);
  return found != reservations_.end() ? found->second.arena : leases.arena(id);
}

Answer kvs_client::ask_to_hold(Request& request) {
  const Time deadline = session.deadline_of(request);
  Answer answer = session.ask(request, deadline);
  // Other threads have released so many later ids that the sidecar can no longer vouch for this one.
  while (answer.reply.status == KVS_STALE && Clock::now() < deadline) answer = session.ask(request, deadline);
  return answer;
}

kvs_id kvs_client::acquire(Request& request, const std::function<void(Answer&)>& keep) {
  bool may_hold = true;
  try {
    Answer answer = ask_to_hold(request);
    // A sidecar may also refuse to queue the reply to a request that it has carried out.
    may_hold = answer.was_resent || answer.reply.status == KVS_LIMIT;
    answer.check();
    may_hold = true;
    keep(answer);
    return request.id;
  } catch (...) {
    if (may_hold) watcher.give_up(request.id);
    throw;
  }
}

Answer kvs_client::finish(Request request) {
  try {
    Answer answer = session.ask(request);
    // It was ended by an earlier copy of the request, or by a wipe.
    if (answer.reply.status != KVS_NOT_FOUND) answer.check();
    return answer;
  } catch (...) {
    watcher.give_up(request.target);
    throw;
  }
}
