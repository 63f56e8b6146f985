cmake_minimum_required(VERSION 3.25)
project(tokenferry_example LANGUAGES CXX)

find_package(tokenferry 0.1 REQUIRED)

add_executable(round_trip round_trip.cpp)
target_link_libraries(round_trip PRIVATE tokenferry::tokenferry)
