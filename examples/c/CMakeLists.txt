# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(client C)

find_package(qfuse 0.1 REQUIRED)

add_executable(client client.c)
target_link_libraries(client PRIVATE qfuse::qfuse m)

add_executable(static_client client.c)
target_link_libraries(static_client PRIVATE qfuse::static)
