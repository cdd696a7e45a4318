//! The extractor handle, its combinators and the missing-key rules.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::request::Parts;

use crate::Key;

/// Reads a [`Key`] from a request of type `R`. Cheap to clone.
///
/// The ready-made extractors read [`Parts`], so one serves every body type.
///
/// # Missing keys
///
/// Requests without a key share [`Key::anonymous`], and the first logs a warning.
/// [`refuse_if_missing`](Self::refuse_if_missing) and [`pass_if_missing`](Self::pass_if_missing)
/// change that. Set on a combination, a rule covers all of it. Otherwise the strictest rule of the
/// missing parts applies: refuse, then anonymous, then pass.
#[must_use]
pub struct Extractor<R = Parts>(Arc<Inner<R>>);

struct Inner<R> {
    source: Source<R>,
    warning: MissingKeyWarning,
}

type Read<R> = dyn Fn(&R) -> Option<Key> + Send + Sync;

enum Source<R> {
    Read { name: Cow<'static, str>, fix: &'static str, read: Box<Read<R>> },
    And(Extractor<R>, Extractor<R>),
    Or(Extractor<R>, Extractor<R>),
    Ruled(Extractor<R>, Rule),
}

/// What becomes of a request without a key, from the most lenient to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Rule {
    Pass,
    Anonymous,
    Refuse,
}

/// The part of an extractor that found nothing.
struct Missing<'a> {
    rule: Rule,
    name: &'a str,
    fix: &'static str,
}

impl Missing<'_> {
    /// A tie goes to `later`: a fallback that finds nothing is the surprise worth naming.
    fn stricter(self, later: Self) -> Self {
        if self.rule > later.rule { self } else { later }
    }
}

/// What a layer is to do with a request. For the limiter crates only.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resolved {
    /// Count it against this key.
    Key(Key),
    /// Count it against [`Key::anonymous`].
    Anonymous,
    /// Refuse it.
    Refuse,
    /// Let it through uncounted.
    Pass,
}

/// A key from a closure, for any request type.
///
/// ```
/// use tower_request_key::{self as key, Key};
///
/// struct Job {
///     tenant: String,
/// }
///
/// let by_tenant = key::from_fn(|job: &Job| Some(Key::new(&job.tenant)));
/// assert_eq!(by_tenant.extract(&Job { tenant: "acme".into() }), Some(Key::new("acme")));
/// ```
pub fn from_fn<R>(read: impl Fn(&R) -> Option<Key> + Send + Sync + 'static) -> Extractor<R> {
    Extractor::reading("from_fn", "return a key from the closure for every request", read)
}

impl<R> Extractor<R> {
    /// The key of both together, which is missing if either is.
    pub fn and(self, other: impl Into<Self>) -> Self {
        Self::new(Source::And(self, other.into()))
    }

    /// This key if the request has it, and otherwise the other.
    pub fn or(self, other: impl Into<Self>) -> Self {
        Self::new(Source::Or(self, other.into()))
    }

    /// Makes a layer refuse requests without a key.
    pub fn refuse_if_missing(self) -> Self {
        Self::new(Source::Ruled(self, Rule::Refuse))
    }

    /// Makes a layer let requests without a key through, unlimited.
    pub fn pass_if_missing(self) -> Self {
        Self::new(Source::Ruled(self, Rule::Pass))
    }

    /// The request's key, if it has one.
    #[must_use]
    pub fn extract(&self, request: &R) -> Option<Key> {
        self.find(request).ok()
    }

    /// The request's key, or what the missing-key rule says. For the limiter crates only.
    #[doc(hidden)]
    pub fn resolve(&self, request: &R) -> Resolved {
        match self.find(request) {
            Ok(key) => Resolved::Key(key),
            Err(Missing { rule: Rule::Pass, .. }) => Resolved::Pass,
            Err(Missing { rule: Rule::Refuse, .. }) => Resolved::Refuse,
            Err(Missing { rule: Rule::Anonymous, name, fix }) => {
                self.0.warning.log_once(name, fix);
                Resolved::Anonymous
            }
        }
    }

    /// `name` and `fix` go into the warning when `read` finds nothing.
    pub(crate) fn reading(
        name: impl Into<Cow<'static, str>>,
        fix: &'static str,
        read: impl Fn(&R) -> Option<Key> + Send + Sync + 'static,
    ) -> Self {
        Self::new(Source::Read { name: name.into(), fix, read: Box::new(read) })
    }

    fn new(source: Source<R>) -> Self {
        Self(Arc::new(Inner { source, warning: MissingKeyWarning::default() }))
    }

    fn find(&self, request: &R) -> Result<Key, Missing<'_>> {
        match &self.0.source {
            Source::Read { name, fix, read } => {
                read(request).ok_or(Missing { rule: Rule::Anonymous, name, fix })
            }
            Source::And(first, second) => match (first.find(request), second.find(request)) {
                (Ok(first), Ok(second)) => Ok(first.and(&second)),
                (Err(first), Err(second)) => Err(first.stricter(second)),
                (Err(missing), _) | (_, Err(missing)) => Err(missing),
            },
            Source::Or(first, second) => first
                .find(request)
                .or_else(|first| second.find(request).map_err(|second| first.stricter(second))),
            Source::Ruled(inner, rule) => {
                inner.find(request).map_err(|missing| Missing { rule: *rule, ..missing })
            }
        }
    }
}

impl<R> Clone for Extractor<R> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<R> fmt::Debug for Extractor<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.source {
            Source::Read { name, .. } => f.write_str(name),
            Source::And(first, second) => write!(f, "{first:?}.and({second:?})"),
            Source::Or(first, second) => write!(f, "{first:?}.or({second:?})"),
            Source::Ruled(inner, rule) => write!(f, "{inner:?}.if_missing({rule:?})"),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct MissingKeyWarning {
    logged: AtomicBool,
}

impl MissingKeyWarning {
    pub(crate) fn log_once(&self, extractor: &str, fix: &str) {
        // Reading first keeps a flood of anonymous requests from contending for the flag.
        if !self.logged.load(Ordering::Relaxed) && !self.logged.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                extractor,
                "a request has no key, and all such requests share one anonymous key: {fix}"
            );
        }
    }
}
