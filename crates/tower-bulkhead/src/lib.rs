//! tower-bulkhead
