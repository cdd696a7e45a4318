//! tower-admission
