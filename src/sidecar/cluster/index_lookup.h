// Asks the directory who holds some objects, on a thread and connections that no update delays.
#pragma once

#include <random>

#include "sidecar/cluster/index_publisher.h"
#include "sidecar/loop/workers.h"

namespace kvside {

class IndexLookup {
 public:
  // The most holders of one object that are read. They are a random few, so a hot prefix spreads over its replicas.
  static constexpr size_t kHoldersRead = 4;

  struct Holders {
    std::vector<Address> some;
    bool has_more = false;
  };
  struct Search {
    std::vector<Hint> hints;
    std::vector<Holders> holders;  // For each hint. Only other members count.
    bool has_failed = false;       // The directory gave no answer for some hint.
  };

  // `timeout` is how long one shard may take. The search then goes on with what the others have said. The reactor calls
  // `done` for each search, in the order in which they were asked for.
  IndexLookup(const ValkeyServer& server, const IndexPublisher& publisher, const Address& self, Millis timeout,
              Reactor& reactor, std::function<void(const Search&)> done);

  void search(std::vector<Hint> hints);

 private:
  // The searches that have gathered during one round trip share the next.
  void post_batch();
  // Returns the commands that remove the hints of nodes that have gone.
  std::vector<Valkey::Command> answer(std::vector<Search>& searches);

  std::function<void(const Search&)> done_;
  std::vector<Search> asked_;
  bool is_searching_ = false;

  // Only the worker uses these.
  Valkey valkey_;
  const IndexPublisher& publisher_;
  std::string number_;
  std::minstd_rand random_{static_cast<uint32_t>(random_id())};

  Background worker_;
};

}  // namespace kvside
