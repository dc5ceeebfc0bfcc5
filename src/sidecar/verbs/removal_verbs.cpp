// The verbs that remove objects. Each answers once the objects are gone from this node's arena and disk.
#include "sidecar/verbs/verbs.h"

namespace kvside {
namespace {

// Removes the keys of the request, and those of a retention. That ends last, so a refused request can be sent again.
Sliced remove_keys(const NodeParts& node, std::shared_ptr<const Retentions::Retention> retention, Caller caller) {
  const Request& request = caller.request();
  std::vector<kvs_bytes> all = request.keys;
  for (size_t index = 0; retention && index < retention->keys.size(); ++index) {
    if (index % kEntriesPerSlice == kEntriesPerSlice - 1) co_await kNextSlice;
    all.push_back(as_bytes(retention->keys[index]));
  }
  // The reply sums up the removals of all slices.
  struct Total {
    size_t slices_left = 0;
    uint64_t objects = 0;
    std::string error;
  };
  const size_t slices = std::max<size_t>(1, (all.size() + kChangesPerSlice - 1) / kChangesPerSlice);
  const auto total = std::make_shared<Total>();
  total->slices_left = slices;
  const Removals::Done add = [total, caller](const Reply& part) {
    total->objects += part.count;
    if (part.status != KVS_OK) total->error = part.error;
    if (--total->slices_left != 0) return;
    caller.reply(total->error.empty() ? Reply{.count = total->objects}
                                      : Reply{.status = KVS_SYSTEM, .error = total->error});
  };
  for (size_t slice = 0; slice < slices; ++slice) {
    if (slice != 0) co_await kNextSlice;
    const Keys keys = Query{.keys = all}.part(slice * kChangesPerSlice, kChangesPerSlice).keys;
    node.removals.await(node.removals.remove(as_view(request.namespaces.front()), keys), Time::max(), add);
    if (request.verb == "invalidate" && node.fetches.object_store != nullptr)
      node.fetches.object_store->forget(node.store.namespaces.find(as_view(request.namespaces.front()), ""), keys);
  }
  if (retention) node.retentions.end(retention->space, request.name, false);
}

void on_remove(const NodeParts& node, const Request& request, const Caller& caller) {
  const NamespaceId space = node.store.find_space(request);
  const bool is_by_name = request.verb == "invalidate";
  if (is_by_name) check_retention_name(request.name);
  node.removals.check_room();
  caller.finish(remove_keys(node, is_by_name ? node.retentions.find(space, request.name) : nullptr, caller));
}

void on_flush(const NodeParts& node, const Request& request, const Caller& caller) {
  (void)node.store.find_space(request);
  node.removals.check_room();
  node.removals.await(node.removals.flush(as_view(request.namespaces.front())), Time::max(),
                      [caller](Reply reply) { caller.reply(std::move(reply)); });
}

void on_clear(const NodeParts& node, const Request& request, const Caller& caller) {
  check_namespace(request.name, "");
  node.removals.check_room();
  Removals::Removal removal = node.removals.clear(request.name);
  const size_t tickets = node.manager.drop_tickets_of_model(request.name);
  node.removals.await(std::move(removal), Time::max(), [caller, tickets](Reply reply) {
    reply.items = tickets;
    caller.reply(std::move(reply));
  });
}

}  // namespace

void add_removal_verbs(const NodeParts& node) {
  serve(node, "remove", on_remove);
  serve(node, "invalidate", on_remove);
  serve(node, "flush", on_flush);
  serve(node, "clear", on_clear);
}

}  // namespace kvside
