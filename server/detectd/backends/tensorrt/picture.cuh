#pragma once

struct Job {                    // JOB in base.py
    const unsigned char* data;  // 16-byte aligned
    int length;
    int width, height;  // as stored
    float threshold;
    bool jpeg;
    unsigned char orientation;
};

struct Picture {  // PICTURE in staging.py
    Job job;
    int left, top, width, height;  // its place in the network's input
    unsigned char* fitted;         // for a JPEG's packed RGB, upright and of that size
};
