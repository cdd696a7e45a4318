//! tower-request-key
