#include "sidecar/removal/flush_orders.h"

namespace kvside {
namespace {

// How far an order's time may be from this node's.
constexpr uint64_t kOrderLifeMs = 300'000;
// The rest come with the locks of their namespaces.
constexpr size_t kOrdersInHello = 64;

}  // namespace

void FlushOrders::check_signature(std::string_view space, const Order& order) const {
  if (std::ranges::count(operators_, order.signer()) == 0) {
    throw Error(KVS_DENIED, "it was not started with --operator {}", order.signer());
  }
  if (!order.is_for(space)) throw Error(KVS_DENIED, "the order is not signed for this namespace");
}

void FlushOrders::obey(std::string_view space, std::string_view packed, Time deadline, Removals::Done done) {
  const Order order(packed);
  check_signature(space, order);
  if (const uint64_t now_ms = unix_ms();
      order.issued_unix_ms() < now_ms - kOrderLifeMs || order.issued_unix_ms() > now_ms + kOrderLifeMs) {
    throw Error(KVS_DENIED, "the order is old, or the clocks are minutes apart");
  }
  removals_.check_room();
  if (removals_.log().is_news(space, order)) carry_out(space, order, false);
  if (order.issued_unix_ms() != issued_ms(space)) {
    throw Error(KVS_DENIED, "it has obeyed a later order; flush again, from a host whose clock is not behind");
  }
  const auto found = carried_out_.find(space);
  removals_.await(found != carried_out_.end() ? found->second : Removals::Removal(), deadline, std::move(done));
}

void FlushOrders::learn(std::span<const kvs_bytes> spaces, std::span<const kvs_bytes> orders) {
  for (size_t i = 0; i < std::min<size_t>({spaces.size(), orders.size(), KVS_RANKS_MAX}); ++i) {
    if (orders[i].size != sizeof(Order)) continue;
    const std::string_view space = as_view(spaces[i]);
    const Order order(as_view(orders[i]));
    if (!removals_.log().is_news(space, order) || order.issued_unix_ms() > unix_ms() + kOrderLifeMs) continue;
    try {
      check_namespace(space, "");
      check_signature(space, order);
    } catch (const Error& error) {
      log(Level::kWarning, "a peer has obeyed a flush of {:?}, and no node will take any of it from this one, since {}",
          space.substr(0, KVS_NAMESPACE_BYTES_MAX), error.what());
      continue;
    }
    carry_out(space, order, true);
  }
}

bool FlushOrders::has_nothing_from_before(std::string_view space, const Order& order) const {
  const NamespaceId id = store_.namespaces.find(space, "");
  const Namespaces::Usage& usage = store_.namespaces.usage(namespace_slot(id));
  if (usage.is_all_new && order.issued_unix_ms() + kOrderLifeMs < started_unix_ms_) return true;
  return usage.drives == 0 && usage.records == store_.holds.count_caches(id);
}

// A node that joined after the flush hears of the order too. If it has nothing from before, it keeps its locks, caches
// and objects.
void FlushOrders::carry_out(std::string_view space, const Order& order, bool is_hearsay) {
  Removals::Removal removal =
      is_hearsay && has_nothing_from_before(space, order) ? removals_.flush_nothing(space) : removals_.flush(space);
  on_obey(space);
  removals_.log_order(space, order, removal);
  carried_out_.insert_or_assign(std::string(space), std::move(removal));
  std::erase_if(carried_out_, [&](const auto& entry) { return issued_ms(entry.first) == 0; });
  log(Level::kInfo, "obeyed the order to flush {:?}, of the operator {}{}", space, order.signer(),
      is_hearsay ? ", which a peer passed on" : "");
}

std::vector<kvs_bytes> FlushOrders::of(std::span<const kvs_bytes> spaces) const {
  const auto& known = removals_.log().orders;
  std::vector<kvs_bytes> orders;
  for (size_t i = 0; i < spaces.size() && !known.empty(); ++i) {
    const auto found = known.find(as_view(spaces[i]));
    if (found == known.end()) continue;
    orders.resize(spaces.size(), as_bytes(""));
    orders[i] = as_bytes(found->second.packed());
  }
  return orders;
}

void FlushOrders::tell(std::span<const kvs_bytes> spaces, Reply& reply) const {
  reply.orders = of(spaces);
  if (reply.orders.empty()) return;
  for (const kvs_bytes space : spaces)
    reply.namespaces.push_back(as_bytes(as_view(space).substr(0, KVS_NAMESPACE_BYTES_MAX)));
}

void FlushOrders::tell_latest(Reply& hello) const {
  std::vector<std::pair<uint64_t, std::string_view>> by_time;
  for (const auto& [space, order] : removals_.log().orders) by_time.emplace_back(order.issued_unix_ms(), space);
  std::ranges::sort(by_time, std::greater());
  by_time.resize(std::min(by_time.size(), kOrdersInHello));
  for (const auto& [time, space] : by_time) hello.namespaces.push_back(as_bytes(space));
  hello.orders = of(hello.namespaces);
}

uint64_t FlushOrders::issued_ms(std::span<const kvs_bytes> orders, size_t rank) {
  return rank < orders.size() && orders[rank].size == sizeof(Order) ? Order(as_view(orders[rank])).issued_unix_ms() : 0;
}

}  // namespace kvside
