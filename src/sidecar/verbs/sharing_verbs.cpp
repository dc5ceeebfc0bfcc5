// The verbs of docs/sharing.md. Each takes one namespace.
#include <kvside_sharing.h>

#include "sidecar/verbs/verbs.h"

namespace kvside {
namespace {

Reply set_term_of(Store& store, const Request& request, Term which, uint64_t value) {
  (void)store.find_space(request);
  store.objects.set_term(as_view(request.namespaces.front()), which, value);
  return {};
}

Reply set_quota(Store& store, const Request& request) {
  if (request.value > KVS_QUOTA_BYTES_MAX) {
    throw Error(KVS_LIMIT, "a quota of {} bytes is past the limit of 32 TiB", request.value);
  }
  return set_term_of(store, request, Term::kQuotaUnits, (request.value + kExtentAlignment - 1) / kExtentAlignment);
}

Reply set_ttl(Store& store, const Request& request) {
  if (request.value > UINT32_MAX) {
    throw Error(KVS_LIMIT, "a time to live of {} seconds is past the limit of {}", request.value, UINT32_MAX);
  }
  return set_term_of(store, request, Term::kTtlSeconds, request.value);
}

Reply set_priority(Store& store, const Request& request) {
  const auto* found = std::ranges::find(kPriorityNames, request.name);
  if (found == kPriorityNames.end()) {
    throw Error(KVS_INVALID, "a priority is low, normal or high, not {:?}", request.name.substr(0, kVerbBytesShown));
  }
  return set_term_of(store, request, Term::kPriority, found - kPriorityNames.begin());
}

Reply set_weight(Store& store, const Request& request) {
  if (request.value > KVS_WEIGHT_PERCENT_MAX) {
    throw Error(KVS_LIMIT, "a weight of {} percent is past the limit of {}", request.value, KVS_WEIGHT_PERCENT_MAX);
  }
  return set_term_of(store, request, Term::kWeightPercent, request.value != kPlainWeightPercent ? request.value : 0);
}

// Past the limit it pins nothing, so it takes back what its earlier slices did.
Sliced on_pin(const NodeParts& node, const Request& request, Caller caller) {
  const std::array spaces{node.store.find_space(request)};
  const Query query{spaces, request.keys, true, true};
  Objects& objects = node.store.objects;
  PinnedEntries found(node.store.holds);
  while (node.store.lock_slice(query, found)) co_await kNextSlice;
  std::vector<Slot> kept;
  std::optional<Error> refusal;
  for (size_t first = 0; first < found.size() && !refusal; first += kChangesPerSlice) {
    if (first != 0) co_await kNextSlice;
    try {
      objects.keep(found.slots().subspan(first, std::min(kChangesPerSlice, found.size() - first)), kept);
    } catch (const Error& error) {
      refusal = error;
    }
  }
  for (size_t index = 0; refusal && index < kept.size(); ++index) {
    if (index % kChangesPerSlice == 0) co_await kNextSlice;
    objects.let_go(kept[index]);
  }
  refusal ? caller.refuse(*refusal) : caller.reply({.count = count_hits(found.slots(), 1)});
}

Sliced on_unpin(const NodeParts& node, const Request& request, Caller caller) {
  const std::array spaces{node.store.find_space(request)};
  const Query query{spaces, request.keys, true};
  Reply reply;
  for (size_t first = 0; first < query.keys.size(); first += kChangesPerSlice) {
    if (first != 0) co_await kNextSlice;
    for (const Slot slot : node.store.find(query.part(first, kChangesPerSlice)))
      reply.count += node.store.objects.let_go(slot) ? 1 : 0;
  }
  caller.reply(std::move(reply));
}

Sliced on_retain(const NodeParts& node, const Request& request, Caller caller) {
  (void)node.store.find_space(request);
  check_retention_name(request.name);
  if (request.value - 1 >= KVS_RETAIN_SECONDS_MAX) {
    throw Error(request.value == 0 ? KVS_INVALID : KVS_LIMIT, "a retention lasts 1 to {} seconds, not {}",
                KVS_RETAIN_SECONDS_MAX, request.value);
  }
  const NamespaceId space = node.store.open_spaces(request).front();
  const Time until = Clock::now() + std::chrono::seconds(request.value);
  Retentions::Outcome outcome;
  for (size_t first = 0; first == 0 || first < request.keys.size(); first += kChangesPerSlice) {
    if (first != 0) co_await kNextSlice;
    if (!node.store.namespaces.is_live(space)) throw Error(KVS_STALE, "the namespace was flushed meanwhile");
    const Keys keys = Query{.keys = request.keys}.part(first, kChangesPerSlice).keys;
    node.retentions.retain(space, request.name, keys, until, outcome);
  }
  caller.reply({.count = outcome.retained, .shortfall = static_cast<uint64_t>(outcome.is_cut ? KVS_LIMIT : KVS_OK)});
}

Sliced on_release(const NodeParts& node, const Request& request, Caller caller) {
  const NamespaceId space = node.store.find_space(request);
  check_retention_name(request.name);
  const std::weak_ptr ending = node.retentions.find(space, request.name);
  node.retentions.end(space, request.name, true);
  const uint64_t keys = ending.expired() ? 0 : ending.lock()->keys.size();
  for (node.retentions.tick(Clock::now()); !ending.expired();) co_await kNextSlice;
  for (Keys rest = request.keys; !rest.empty();) {
    if (rest.size() != request.keys.size()) co_await kNextSlice;
    const Keys part = rest.last(std::min(rest.size(), kChangesPerSlice));
    node.retentions.dismiss(space, part);
    rest = rest.first(rest.size() - part.size());
  }
  caller.reply({.count = keys});
}

}  // namespace

void add_sharing_verbs(const NodeParts& node) {
  const auto add = [&](std::string_view verb, Reply (*handler)(Store&, const Request&)) {
    node.server.serve(verb, [&node, handler](const Request& request, const Caller& caller) {
      caller.reply(handler(node.store, request));
    });
  };
  add("quota", set_quota);
  add("ttl", set_ttl);
  add("priority", set_priority);
  add("weight", set_weight);
  serve(node, "retain", on_retain);
  serve(node, "release", on_release);
  serve(node, "pin", on_pin);
  serve(node, "unpin", on_unpin);
}

}  // namespace kvside
