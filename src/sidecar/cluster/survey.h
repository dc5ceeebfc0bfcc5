// Puts one question to many nodes, a few at a time, and gives a status and an answer for each.
#pragma once

#include "sidecar/peers/links.h"

namespace kvside {

class Survey final : public Task {
 public:
  struct Row {
    Address address;
    kvs_status status = KVS_RUNNING;
    std::string text;  // The node's JSON, or why there is none.
    LinkRef link;
  };
  // There is no row for an address that turned out to be this node's own.
  using Done = std::function<void(std::vector<Row>)>;

  // `ask` is the encoded request, but for its id.
  Survey(uint64_t id, Hold& hold, Links& links, const std::vector<Address>& nodes, std::string ask, Time deadline,
         Done done);

  void start(Time now) { go_on(now); }
  void link_up(Link& link, Time now) override;
  void link_lost(Link& link, kvs_status why, Time now) override;
  void answered(Link& link, const Reply& reply, Time now) override;

 private:
  void go_on(Time now);
  void send(Row& row, Time now);
  void end(Row& row, kvs_status status, std::string text);
  Row* row_of(const Link& link);
  bool stop(Time now) override;
  [[nodiscard]] std::string waiting_for() const override { return "peers"; }

  Links& links_;
  std::vector<Row> rows_;
  std::string ask_;
  Done done_;
  size_t started_ = 0, open_ = 0;
};

}  // namespace kvside
