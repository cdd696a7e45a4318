//! The core's primitives. In this crate's unit tests they are loom's, so that loom checks the code
//! that ships, and no other crate has to be built differently.

#[cfg(not(test))]
use std::sync as imp;
use std::sync::PoisonError;

pub(super) use imp::atomic::AtomicU64;
#[cfg(test)]
use loom::sync as imp;

/// A mutex that ignores poisoning, because permits are released while panics unwind.
pub(crate) struct Mutex<T>(imp::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> imp::MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
