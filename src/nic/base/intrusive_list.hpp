// A list whose members carry their own links, so that joining and leaving never allocate.
#pragma once

namespace anyverbs::nic {

template <class T>
class IntrusiveList;

// Derive T from ListLink<T>. A member leaves its list when it is destroyed.
template <class T>
class ListLink {
public:
    ListLink() = default;
    ListLink(const ListLink&) = delete;
    ListLink& operator=(const ListLink&) = delete;
    ~ListLink() { unlink(); }

    [[nodiscard]] bool linked() const noexcept { return next_ != this; }
    void unlink() noexcept {
        previous_->next_ = next_;
        next_->previous_ = previous_;
        previous_ = next_ = this;
    }

private:
    friend class IntrusiveList<T>;
    ListLink* previous_ = this;
    ListLink* next_ = this;
};

template <class T>
class IntrusiveList {
public:
    IntrusiveList() = default;
    IntrusiveList(const IntrusiveList&) = delete;
    IntrusiveList& operator=(const IntrusiveList&) = delete;
    ~IntrusiveList() { clear(); }

    [[nodiscard]] bool empty() const noexcept { return !ends_.linked(); }
    [[nodiscard]] T* first() const noexcept { return member(ends_.next_); }
    [[nodiscard]] T* last() const noexcept { return member(ends_.previous_); }
    [[nodiscard]] T* after(ListLink<T>& item) const noexcept { return member(item.next_); }
    [[nodiscard]] T* before(ListLink<T>& item) const noexcept { return member(item.previous_); }

    // Moves `item` here from wherever it was. A null `position` means the front.
    void insert_after(ListLink<T>* position, ListLink<T>& item) noexcept {
        item.unlink();
        ListLink<T>* previous = position != nullptr ? position : &ends_;
        item.previous_ = previous;
        item.next_ = previous->next_;
        previous->next_->previous_ = &item;
        previous->next_ = &item;
    }
    void push_back(ListLink<T>& item) noexcept {
        item.unlink();
        insert_after(ends_.previous_, item);
    }
    T* pop_front() noexcept {
        T* item = first();
        if (item != nullptr) ends_.next_->unlink();
        return item;
    }
    // Appends all of `other`, in constant time.
    void take(IntrusiveList& other) noexcept {
        if (other.empty()) return;
        other.ends_.next_->previous_ = ends_.previous_;
        ends_.previous_->next_ = other.ends_.next_;
        other.ends_.previous_->next_ = &ends_;
        ends_.previous_ = other.ends_.previous_;
        other.ends_.previous_ = other.ends_.next_ = &other.ends_;
    }
    void clear() noexcept {
        while (!empty()) ends_.next_->unlink();
    }

private:
    T* member(ListLink<T>* link) const noexcept { return link == &ends_ ? nullptr : static_cast<T*>(link); }

    ListLink<T> ends_;
};

}  // namespace anyverbs::nic
