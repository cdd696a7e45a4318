//! The warnings and errors of the whole process. Tests tell theirs by a store's or limiter's name.

use std::io;
use std::sync::Once;

use harness::eventually;
use parking_lot::Mutex;

static TEXT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Writer;

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TEXT.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn capture() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let format = tracing_subscriber::fmt().with_ansi(false);
        format.with_max_level(tracing::Level::WARN).with_writer(|| Writer).init();
    });
}

/// Whether one line has all of `words`.
pub(crate) fn has(words: &[&str]) -> bool {
    let text = String::from_utf8_lossy(&TEXT.lock()).into_owned();
    text.lines().any(|line| words.iter().all(|word| line.contains(word)))
}

pub(crate) async fn says(words: &[&str]) {
    eventually(&format!("the log says {words:?}"), async || has(words)).await;
}
