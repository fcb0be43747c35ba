#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace ortweld {

// One object for each key, for as long as anyone holds it. A model's layers repeat the same few
// programs. Shared, they stay in the processor's cache while the weights stream through it.
template <class Key, class Object>
class LiveObjects {
 public:
  template <class Make>
  static std::shared_ptr<Object> find_or_make(const Key& key, Make&& make) {
    static auto& live = *new LiveObjects;  // a run may still compile while the process exits
    const std::lock_guard lock(live.mutex_);
    if (live.objects_.size() >= live.next_sweep_) {
      std::erase_if(live.objects_, [](const auto& entry) { return entry.second.expired(); });
      live.next_sweep_ = 2 * live.objects_.size() + 16;
    }
    std::weak_ptr<Object>& known = live.objects_[key];
    std::shared_ptr<Object> object = known.lock();
    if (!object) known = object = make();
    return object;
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Object>> objects_;
  size_t next_sweep_ = 0;
};

}  // namespace ortweld
