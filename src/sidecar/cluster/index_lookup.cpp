#include "sidecar/cluster/index_lookup.h"

namespace kvside {

IndexLookup::IndexLookup(const ValkeyServer& server, const IndexPublisher& publisher, const Address& self,
                         Millis timeout, Reactor& reactor, std::function<void(const Search&)> done)
    : done_(std::move(done)),
      valkey_(server, timeout),
      publisher_(publisher),
      number_(node_number(self)),
      worker_(reactor) {}

void IndexLookup::search(std::vector<Hint> hints) {
  asked_.push_back({std::move(hints)});
  post_batch();
}

void IndexLookup::post_batch() {
  if (asked_.empty() || std::exchange(is_searching_, true)) return;
  worker_.post([this, searches = std::exchange(asked_, {})]() mutable {
    std::vector<Valkey::Command> removals = answer(searches);
    return [this, searches = std::move(searches), removals = std::move(removals)] {
      for (const Search& search : searches) done_(search);
      is_searching_ = false;
      post_batch();
      if (removals.empty()) return;
      worker_.post([this, removals] {
        valkey_.run(removals);
        return [] {};
      });
    };
  });
}

// A holder that is not in the publisher's list has just joined, or has gone. Only that takes a second round trip.
std::vector<Valkey::Command> IndexLookup::answer(std::vector<Search>& searches) {
  std::vector<Valkey::Command> commands, checks, removals;
  for (const Search& search : searches) {
    for (const Hint hint : search.hints)
      commands.push_back({part_of(hint), {"SRANDMEMBER", hint_key(hint), std::to_string(kHoldersRead)}});
  }
  valkey_.add_guides(publisher_.state().shards);
  const std::vector<Valkey::Answer> answers = valkey_.run(commands);

  const IndexPublisher::State state = publisher_.state();
  const std::shared_ptr<const Members>& members = state.members;
  std::map<std::string, size_t> strangers;
  for (const Valkey::Answer& answer : answers) {
    for (const std::string& number : answer.value_or(Valkey::Words())) {
      if (members->contains(number) || !strangers.emplace(number, checks.size()).second) continue;
      checks.push_back({kMembersPart, {"HGET", members_key(), number}});
    }
  }
  const std::vector<Valkey::Answer> verdicts = valkey_.run(checks);

  auto answer = answers.begin();
  for (Search& search : searches) {
    for (const Hint hint : search.hints) {
      search.has_failed |= !*answer;
      const Valkey::Words numbers = (answer++)->value_or(Valkey::Words());
      Holders& holders = search.holders.emplace_back(Holders{.has_more = numbers.size() >= kHoldersRead});
      for (const std::string& number : numbers) {
        if (number == number_) continue;
        if (const auto known = members->find(number); known != members->end()) {
          holders.some.push_back(known->second.address);
        } else if (const Valkey::Answer& verdict = verdicts[strangers[number]]; verdict && verdict->empty()) {
          removals.push_back({part_of(hint), {"SREM", hint_key(hint), number}});
        } else if (const auto member = verdict ? Member::parse(verdict->front()) : std::nullopt) {
          holders.some.push_back(member->address);
        }
      }
      // The server gives a small set in its own order.
      std::ranges::shuffle(holders.some, random_);
    }
  }
  // A server that refuses a write may end the connection, which the searches need.
  return state.is_up ? removals : std::vector<Valkey::Command>();
}

}  // namespace kvside
