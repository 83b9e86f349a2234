//! How an inner setting combines with an outer one.

use std::path::PathBuf;

use super::gateway::{ProxyRule, RequestRule};
use super::live::WindowRule;
use super::rules::{ErrorPage, FixedReply, HeaderRule, Named, Redirect};
use super::store::{FollowedHost, LifetimeRule};
use crate::cmd::serve::access_log;
use crate::net::{Address, Network};

pub trait Setting: Clone {
    fn is_set(&self) -> bool;

    fn inherit(&mut self, outer: &Self) {
        if !self.is_set() {
            self.clone_from(outer);
        }
    }
}

impl<T: Clone> Setting for Option<T> {
    fn is_set(&self) -> bool {
        self.is_some()
    }
}

impl<T: Listed> Setting for Vec<T> {
    fn is_set(&self) -> bool {
        !self.is_empty()
    }

    fn inherit(&mut self, outer: &Self) {
        if T::ADDS_UP || self.is_empty() {
            self.splice(..0, outer.iter().cloned());
        }
    }
}

pub trait Listed: Clone {
    /// Whether an inner list goes after the outer one, where its rules win, or replaces it.
    const ADDS_UP: bool = true;
}

impl Listed for HeaderRule {}
impl Listed for ErrorPage {}
impl Listed for Redirect {}
impl Listed for Named {}
impl Listed for FixedReply {}
impl Listed for ProxyRule {}
impl Listed for RequestRule {}
impl Listed for LifetimeRule {}
impl Listed for FollowedHost {}
impl Listed for WindowRule {}

impl Listed for access_log::Field {
    const ADDS_UP: bool = false;
}

impl Listed for Address {
    const ADDS_UP: bool = false;
}

impl Listed for PathBuf {
    const ADDS_UP: bool = false;
}

impl Listed for Network {
    const ADDS_UP: bool = false;
}

impl Listed for String {
    const ADDS_UP: bool = false;
}
