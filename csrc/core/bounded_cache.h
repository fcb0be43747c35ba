// A few things that are costly to make, for callers that can also do without.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

namespace ortweld {

// Once it is full, a newcomer gets in only if it is asked for twice as often as some entry. So keys
// that never repeat, or more keys than fit, cannot make it thrash.
template <class Value>
class BoundedCache {
 public:
  using Key = std::vector<int64_t>;

  // `patience` is how often a key has to be missed before it can push out an entry.
  BoundedCache(size_t capacity, int64_t patience) : capacity_(capacity), patience_(patience) {}

  // Null if the key is not worth an entry yet.
  template <class Make>
  Value* find(const Key& key, Make&& make) {
    if (const auto found = entries_.find(key); found != entries_.end()) {
      ++found->second.hits;
      return found->second.value.get();
    }
    if (entries_.size() == capacity_ && !makes_room_for(key)) return nullptr;
    return entries_.emplace(key, Entry{make()}).first->second.value.get();
  }

  // Removes an entry and gives its value, or null.
  std::unique_ptr<Value> take(const Key& key) {
    auto entry = entries_.extract(key);
    return entry ? std::move(entry.mapped().value) : nullptr;
  }

 private:
  static constexpr size_t kMaxMissedKeys = 1024;

  struct Entry {
    std::unique_ptr<Value> value;
    int64_t hits = 0;
  };

  bool makes_room_for(const Key& key) {
    if (misses_.size() == kMaxMissedKeys) start_counting();
    if (++misses_[key] < patience_) return false;
    const auto coldest =
        std::ranges::min_element(entries_, {}, [](const auto& each) { return each.second.hits; });
    const bool is_cold = 2 * coldest->second.hits < patience_;
    if (is_cold) entries_.erase(coldest);
    start_counting();
    return is_cold;
  }

  void start_counting() {
    misses_.clear();
    for (auto& [key, entry] : entries_) entry.hits = 0;
  }

  const size_t capacity_;
  const int64_t patience_;
  std::map<Key, Entry> entries_;
  std::map<Key, int64_t> misses_;
};

}  // namespace ortweld
