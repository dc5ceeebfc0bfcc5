// What the parts of an engine share.
#pragma once

#include "net/loops.h"
#include "payload/devices.h"
#include "payload/wire.h"

namespace kvside::payload {

struct News {
  std::vector<Asked> asked;
  std::vector<Landed> landed;
  std::vector<std::string> notes, warnings;  // For the operator.
  size_t strangers = 0;                      // Streams that were closed, since they proved no secret.
  std::string failure;                       // The engine cannot go on.
};

// Any thread posts news, and the engine's user takes them.
class Board {
 public:
  template <class Change>
  void post(const Change& change) {
    std::unique_lock lock(mutex_);
    change(news_);
    if (std::exchange(is_raised_, true)) return;
    lock.unlock();
    has_news_.raise();
  }
  void warn(std::string line) {
    post([&](News& news) { news.warnings.push_back(std::move(line)); });
  }

  [[nodiscard]] int fd() const { return has_news_.fd(); }
  News take() {
    has_news_.clear();
    const std::lock_guard lock(mutex_);
    is_raised_ = false;
    return std::exchange(news_, {});
  }

 private:
  std::mutex mutex_;
  News news_;
  bool is_raised_ = false;
  Signal has_news_;
};

struct Settings {
  std::span<char> arena;
  int arena_file = -1;  // For sendfile(), if its file system has that.
  Devices devices;
  size_t streams = 1;  // To each peer, and as many threads.
  Millis stall{1000};  // A peer that owes bytes and is quiet for this long counts as broken.
  bool calls_own_user = false;
};

struct Shared {
  [[nodiscard]] bool are_cards_ready() const {
    return std::ranges::all_of(cards, [](const auto& card) { return card->is_ready(); });
  }

  const Settings settings;
  std::unique_ptr<Tls> tls;  // Null in a cluster with no key.
  Connection::Security security{tls.get(), tls&& settings.devices.transport != Transport::kTcp,
                                settings.calls_own_user};
  Board board;
  Loops loops{settings.streams};
  std::vector<std::unique_ptr<ucx::Card>> cards;
};

}  // namespace kvside::payload
