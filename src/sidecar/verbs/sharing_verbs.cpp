// The verbs of docs/sharing.md. Each takes one namespace, and is answered at once.
#include <kvside_sharing.h>

#include "sidecar/verbs/verbs.h"

namespace kvside {
namespace {

Reply set_term_of(Store& store, const Request& request, Term which, uint64_t value) {
  (void)store.find_space(request);
  store.objects.set_term(as_view(request.namespaces.front()), which, value);
  return {};
}

std::vector<Slot> slots_named(const Store& store, const Request& request) {
  const NamespaceId space = store.find_space(request);
  return store.find({.spaces = {&space, 1}, .keys = request.keys, .each = true});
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

Reply pin_keys(Store& store, const Request& request) {
  return {.count = store.objects.keep(slots_named(store, request))};
}

Reply unpin_keys(Store& store, const Request& request) {
  Reply reply;
  for (const Slot slot : slots_named(store, request)) reply.count += store.objects.let_go(slot) ? 1 : 0;
  return reply;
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
  add("pin", pin_keys);
  add("unpin", unpin_keys);
}

}  // namespace kvside
