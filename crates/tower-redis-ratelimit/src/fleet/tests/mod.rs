//! Fleet bulkheads against real servers.
