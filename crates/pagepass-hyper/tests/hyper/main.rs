//! File responses under real servers, asked by hyper's client and by raw sockets.

mod middleware;
mod responses;
mod services;
mod serving;
mod site;
