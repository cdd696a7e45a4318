//! A key's inline storage.

use std::fmt;

/// Bytes past `len` stay zero, so comparing and cloning are fixed-size operations on 64 bytes,
/// which is what a general-purpose inline string cannot offer.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Buffer {
    bytes: [u8; Self::CAPACITY],
    len: u8,
}

impl Buffer {
    pub(super) const CAPACITY: usize = 63;

    #[inline]
    pub(super) fn starting(kind: &'static str) -> Self {
        let mut buffer = Self { bytes: [0; Self::CAPACITY], len: 0 };
        buffer.push(kind.as_bytes());
        buffer
    }

    /// Appends `piece` if all of it fits, and says whether it did.
    #[inline]
    pub(super) fn push(&mut self, piece: &[u8]) -> bool {
        let start = usize::from(self.len);
        let end = start + piece.len();
        let Some(room) = self.bytes.get_mut(start..end) else { return false };
        room.copy_from_slice(piece);
        self.len = end as u8;
        true
    }

    #[inline]
    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

impl fmt::Write for Buffer {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        if self.push(piece.as_bytes()) { Ok(()) } else { Err(fmt::Error) }
    }
}
