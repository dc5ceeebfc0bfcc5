// Asks the directory who holds some objects, on a thread and connections that no update delays.
#pragma once

#include <condition_variable>
#include <random>
#include <thread>

#include "sidecar/cluster/index_publisher.h"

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
    bool has_failed = false;       // For some hint.
  };

  // `timeout` is how long one shard may take. The search then goes on with what the others have said.
  IndexLookup(const ValkeyServer& server, const IndexPublisher& publisher, const Address& self, Millis timeout);
  ~IndexLookup();

  void search(std::vector<Hint> hints);
  // In the order in which they were asked for.
  std::vector<Search> take_done();

  Signal news;

 private:
  void run();
  // Returns the commands that remove the hints of nodes that have gone.
  std::vector<Valkey::Command> answer(std::vector<Search>& searches);

  std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<Search> asked_, done_;
  bool is_stopping_ = false;

  Valkey valkey_;
  const IndexPublisher& publisher_;
  std::string number_;
  std::minstd_rand random_{static_cast<uint32_t>(random_id())};
  std::thread thread_;
};

}  // namespace kvside
