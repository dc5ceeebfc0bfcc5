// Makes a cluster flush hold, also against the nodes that it has not reached.
//
// A node keeps the last order that it has obeyed for each namespace, and shows it to its peers whenever they exchange
// objects. A peer that is behind obeys the order then, and no node takes objects from a peer that stays behind.
#pragma once

#include "sidecar/removal/removals.h"

namespace kvside {

class FlushOrders {
 public:
  FlushOrders(const Config& config, const Store& store, Removals& removals)
      : operators_(config.operators), store_(store), removals_(removals) {}

  // Carries out an order that an operator has just given. An order works only once, so a peer gains nothing by
  // replaying it: a repeat waits for the same removal. Throws KVS_DENIED.
  void obey(std::string_view space, std::string_view packed, Time deadline, Removals::Done done);
  // Obeys those of a peer's orders that are new here, and signed by an operator of this node.
  void learn(std::span<const kvs_bytes> spaces, std::span<const kvs_bytes> orders);

  // What a request shows: an order or nothing for each namespace, or an empty list if none has one.
  [[nodiscard]] std::vector<kvs_bytes> of(std::span<const kvs_bytes> spaces) const;
  // Adds those orders to a reply, which then points to the names.
  void tell(std::span<const kvs_bytes> spaces, Reply& reply) const;
  // Adds the latest orders to a hello, so that a node which comes back catches up before its clients read or store
  // anything.
  void tell_latest(Reply& hello) const;

  [[nodiscard]] const auto& all() const { return removals_.log().orders; }
  // The time of a namespace's last order, or 0: on this node, and in a peer's message.
  [[nodiscard]] uint64_t issued_ms(std::string_view space) const { return removals_.log().issued_ms(space); }
  [[nodiscard]] static uint64_t issued_ms(std::span<const kvs_bytes> orders, size_t rank);

  // Called once the namespace has been flushed, to drop what else refers to its old objects.
  std::function<void(std::string_view space)> on_obey = [](std::string_view /*space*/) {};

 private:
  void check_signature(std::string_view space, const Order& order) const;
  [[nodiscard]] bool has_nothing_from_before(std::string_view space, const Order& order) const;
  void carry_out(std::string_view space, const Order& order, bool is_hearsay);

  std::vector<std::string> operators_;
  const Store& store_;
  Removals& removals_;
  uint64_t started_unix_ms_ = unix_ms();
  std::map<std::string, Removals::Removal, std::less<>> carried_out_;  // Since the start, for the orders in the log.
};

}  // namespace kvside
