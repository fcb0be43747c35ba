// A vector of plain values that allocates nothing until it has more than kInPlace of them. Every
// run of a node makes dozens of shapes, and a model of small nodes would spend its time in malloc.
//
// Unlike std::vector's, its elements move when it is moved.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <type_traits>
#include <utility>

namespace ortweld {

template <class T, size_t kInPlace>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  using value_type = T;

  SmallVector() = default;
  explicit SmallVector(size_t count, T value = {}) { resize(count, value); }
  SmallVector(std::initializer_list<T> values) { assign(values.begin(), values.end()); }
  template <std::forward_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    assign(first, last);
  }
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector(SmallVector&& other) noexcept { *this = std::move(other); }

  SmallVector& operator=(const SmallVector& other) {
    if (heap_ || other.heap_) {
      if (this != &other) assign(other.begin(), other.end());
    } else {
      in_place_ = other.in_place_;
      size_ = other.size_;
    }
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    in_place_ = other.in_place_;
    heap_ = std::move(other.heap_);
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, kInPlace);
    return *this;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return heap_ ? heap_.get() : in_place_.data(); }
  const T* data() const { return heap_ ? heap_.get() : in_place_.data(); }
  T* begin() { return data(); }
  const T* begin() const { return data(); }
  T* end() { return data() + size_; }
  const T* end() const { return data() + size_; }
  T& operator[](size_t k) { return data()[k]; }
  const T& operator[](size_t k) const { return data()[k]; }
  T& back() { return end()[-1]; }
  const T& back() const { return end()[-1]; }

  void clear() { size_ = 0; }
  void pop_back() { --size_; }
  void push_back(T value) {
    reserve(size_ + 1);
    data()[size_++] = value;
  }
  void resize(size_t count, T value = {}) {
    reserve(count);
    if (count > size_) std::fill(end(), begin() + count, value);
    size_ = count;
  }
  template <std::forward_iterator Iterator>
  void assign(Iterator first, Iterator last) {
    clear();
    for (; first != last; ++first) push_back(*first);
  }
  // Puts other values in place of those from `first` to `end`.
  void replace(size_t first, size_t end, const SmallVector& values) {
    SmallVector result(begin(), begin() + first);
    for (T value : values) result.push_back(value);
    for (size_t k = end; k < size_; ++k) result.push_back((*this)[k]);
    *this = std::move(result);
  }
  void insert(size_t place, const SmallVector& values) { replace(place, place, values); }
  void erase(size_t place) { replace(place, place + 1, {}); }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    return std::ranges::equal(a, b);
  }
  friend auto operator<=>(const SmallVector& a, const SmallVector& b)
    requires std::three_way_comparable<T>
  {
    return std::lexicographical_compare_three_way(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  void reserve(size_t count) {
    if (count > capacity_) [[unlikely]]
      grow(std::max(count, 2 * capacity_));
  }
  [[gnu::noinline]] void grow(size_t capacity) {
    auto larger = std::make_unique<T[]>(capacity);
    std::copy(begin(), end(), larger.get());
    heap_ = std::move(larger);
    capacity_ = capacity;
  }

  std::unique_ptr<T[]> heap_;
  size_t size_ = 0, capacity_ = kInPlace;
  std::array<T, kInPlace> in_place_ = {};
};

}  // namespace ortweld
