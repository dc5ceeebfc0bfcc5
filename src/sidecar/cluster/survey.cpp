#include "sidecar/cluster/survey.h"

namespace kvside {
namespace {

constexpr size_t kNodesAtOnce = 64, kErrorBytesKept = 512;

}  // namespace

Survey::Survey(uint64_t id, Hold& hold, Links& links, const std::vector<Address>& nodes, std::string ask, Time deadline,
               Done done)
    : Task(id, hold, nodes.size(), deadline), links_(links), ask_(std::move(ask)), done_(std::move(done)) {
  for (const Address& address : nodes) rows_.push_back({address});
}

void Survey::go_on(Time now) {
  while (started_ < rows_.size() && open_ < kNodesAtOnce && !is_stopping()) {
    Row& row = rows_[started_++];
    ++open_;
    try {
      row.link = links_.demand(row.address, now);
      row.link->retry(now);
      row.link->wake(now);
      if (row.link->state() == Link::State::kUp) {
        send(row, now);
      } else if (row.link->state() != Link::State::kConnecting) {
        end(row, row.link->state() == Link::State::kSelf ? KVS_OK : KVS_PEER_FAILED, "");
      }
    } catch (const Error& error) {
      end(row, error.status(), error.what());
    }
  }
  conclude(now);
}

void Survey::send(Row& row, Time now) {
  Request request;
  decode(ask_, request);
  request.id = id();
  request.timeout_ms = row.link->lease_life_ms();
  if (!row.link->send(std::move(request), now)) end(row, KVS_PEER_FAILED, "it takes no more requests");
}

// A row that is done and has no text is this node's.
void Survey::end(Row& row, kvs_status status, std::string text) {
  row.status = status;
  row.text = status != KVS_OK && text.empty() && row.link ? row.link->trouble() : std::move(text);
  row.link.reset();
  --open_;
  settle(&row - rows_.data(), KVS_OK);
}

Survey::Row* Survey::row_of(const Link& link) {
  const auto found = std::ranges::find(rows_, &link, [](const Row& row) { return row.link.get(); });
  return found != rows_.end() ? &*found : nullptr;
}

void Survey::link_up(Link& link, Time now) {
  if (Row* row = row_of(link)) send(*row, now);
  go_on(now);
}

void Survey::link_lost(Link& link, kvs_status why, Time now) {
  if (Row* row = row_of(link)) end(*row, why, "");
  go_on(now);
}

void Survey::answered(Link& link, const Reply& reply, Time now) {
  Row* row = row_of(link);
  if (row == nullptr) return;
  const kvs_status status = to_status(reply.status);
  if (status == KVS_RUNNING && reply.error.empty()) {
    send(*row, now);
  } else if (status == KVS_OK && !reply.json.empty()) {
    end(*row, KVS_OK, std::string(reply.json));
  } else {
    end(*row, status > KVS_RUNNING ? status : KVS_PEER_FAILED,
        "it refused: " + plain(reply.error.substr(0, kErrorBytesKept)));
  }
  go_on(now);
}

bool Survey::stop(Time /*now*/) {
  std::vector<Row> rows = std::exchange(rows_, {});
  std::erase_if(rows, [](const Row& row) { return row.status == KVS_OK && row.text.empty(); });
  for (Row& row : rows) {
    if (row.status == KVS_RUNNING) row = {row.address, KVS_TIMEOUT, "the deadline passed"};
  }
  done_(std::move(rows));
  return true;
}

}  // namespace kvside
